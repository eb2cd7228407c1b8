// Gives the browser's Back and Forward the places that the reader has left within this page.
class Trail {
  // `capture` returns a function that brings back the page as it is now.
  constructor(capture) {
    Object.assign(this, { capture, places: [], at: 0, visit: Date.now() });
    history.scrollRestoration = "manual";
    history.replaceState({ visit: this.visit, at: 0 }, "");
    window.addEventListener("popstate", ({ state }) => {
      if (state?.visit !== this.visit) return; // It is from before a reload.
      this.places[this.at] = this.capture();
      this.at = state.at;
      this.places[this.at]();
    });
  }

  leave() {
    this.places.splice(this.at, Infinity, this.capture());
    history.pushState({ visit: this.visit, at: ++this.at }, "");
  }
}

// The column that describes whatever is selected. Each new subject is a step in the browser's history.
class Details {
  // `capture` returns a function that brings back the rest of the page as it is now.
  constructor(onclose, capture) {
    this.body = html("div");
    this.back = html("button", { class: "link back", onclick: () => history.back() }, "\u2039 Back");
    const close = html("button", { class: "close", "aria-label": "Close the details", title: "Close (Escape)", onclick: onclose }, "\u00d7");
    this.element = html("section", { class: "details panel", hidden: "", tabindex: -1, "aria-label": "Details" }, close, this.back, this.body);
    this.trail = new Trail(() => this.capture(capture()));
  }

  show(...parts) {
    const hadFocus = this.element.contains(document.activeElement);
    this.trail.leave();
    releaseCard();
    this.back.hidden = this.element.hidden;
    this.body.replaceChildren(html("div", {}, parts));
    this.element.hidden = false;
    this.element.scrollTop = 0;
    if (hadFocus) this.element.focus();
  }

  capture(restoreRest) {
    const [content, card, focus] = [this.body.firstChild || "", document.querySelector(".card.active"), document.activeElement];
    const [{ hidden, scrollTop }, isFirst, { scrollY }] = [this.element, this.back.hidden, window];
    return () => {
      this.body.replaceChildren(content);
      Object.assign(this.element, { hidden, scrollTop });
      this.back.hidden = isFirst;
      releaseCard();
      card?.classList.add("active");
      restoreRest();
      window.scrollTo(0, scrollY);
      focus?.focus({ preventScroll: true });
    };
  }
}

function facts(rows) {
  return html("dl", {}, rows.filter((row) => row && row[1]).map(([key, value]) => [html("dt", {}, term(key.toLowerCase(), key)), html("dd", {}, value)]));
}

function kernelFacts(kernel, time, name) {
  const share = totalMs(time) && kernelMs(kernel, time) !== null && ` (${percent(kernelMs(kernel, time) / totalMs(time))} of all)`;
  const explained = (word) => (Object.hasOwn(DATA.terms, word) ? [word, html("span", { class: "soft meaning" }, DATA.terms[word])] : word);
  const isTypeExplained = Object.hasOwn(DATA.terms, kernel.type);
  return facts([
    ["Kernel", name],
    ["Source", kernel.predicted && explained("predicted")],
    ["Kind", isTypeExplained ? kernel.kind : explained(kernel.kind)],
    ["Type", kernel.type !== kernel.kind && explained(kernel.type)],
    ["Precision", kernel.precision || "unknown"], ["Reads", kernel.inputs], ["Writes", kernel.outputs],
    ["Measured", kernel.ms !== null && [duration(kernel.ms, true), share]],
    ["Estimated", kernel.estimated_ms !== null && [duration(kernel.estimated_ms, false), kernel.ms === null && share]],
    ["Moves", byteSize(kernel.bytes)], ["Weights", kernel.weight_bytes && byteSize(kernel.weight_bytes)],
    ["Why", kernel.reason], ["Tactic", kernel.tactic],
  ]);
}

function placeText({ message, fix, gain }, finding) {
  return [
    html("p", {}, message), fix && html("p", { class: "fix" }, "Fix: " + fix),
    gain > 0 && html("p", { class: "soft" }, "Estimated gain here: ", duration(gain, false), ` on ${finding.gainFor}`),
  ];
}

// The buttons stay while the place changes, so that they keep the focus.
function stepper(title, places, visit) {
  let at = 0;
  const [counter, body] = [html("b", { class: "position", "aria-live": "polite" }), html("div")];
  const go = (by) => {
    at = (at + by + places.length) % places.length;
    counter.textContent = `${at + 1} of ${places.length}`;
    body.replaceChildren(html("div", {}, visit(places[at])));
  };
  const button = (by, label, text) => html("button", { "aria-label": label, disabled: places.length < 2 && "", onclick: () => go(by) }, text);
  const steps = html("div", { class: "steps" }, button(-1, "Previous place", "\u2039 Previous"), counter, button(1, "Next place", "Next \u203a"));
  return { element: [html("h3", {}, title), steps, body], go };
}

// A card that opens its places in the details. A further click goes to the next.
function steppingCard(makeCard, details, title, places, visit) {
  let steps = null;
  const button = makeCard(() => {
    if (button.classList.contains("active")) return steps.go(1);
    steps = stepper(title, places, visit);
    details.show(steps.element);
    return steps.go(0);
  });
  return button;
}

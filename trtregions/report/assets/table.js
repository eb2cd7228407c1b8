// The sortable table of kernels. A column is a label, a key and, for numbers, a formatter.
const MOST_ROWS = 3000;

const kernelMs = (kernel, time) => (time.basis === "profile" ? kernel.ms : kernel.estimated_ms);
const totalMs = (time) => (time.basis === "profile" ? time.measured_ms : time.estimated_ms);

function kernelRows(kernels, time) {
  const share = (ms) => (ms !== null && totalMs(time) ? ms / totalMs(time) : null);
  return kernels.map((kernel, id) => ({ ...kernel, id, share: share(kernelMs(kernel, time)) }));
}

const filled = (columns, rows) => columns.filter(([, key]) => rows.some((row) => row[key] !== null));
const TIME_COLUMNS = [
  ["Time", "ms", milliseconds], ["Estimate", "estimated_ms", (ms) => duration(ms, false)], ["Share", "share", percent],
];

class KernelTable {
  constructor(title, columns, rows, onopen) {
    Object.assign(this, { title, rows, onopen, chosen: null, label: "", words: [], selected: [], heading: html("h2") });
    this.columns = filled(columns, rows);
    this.body = html("tbody", { onkeydown: (event) => this.press(event) });
    this.heads = this.columns.map(([label, key, format]) =>
      html("th", { class: format ? "number" : "" }, html("button", { onclick: () => this.sort(key) }, label)));
    const table = html("table", { class: "kernels" }, html("thead", {}, html("tr", {}, this.heads)), this.body);
    this.bar = html("div", { class: "bar" }, this.heading);
    this.scroller = html("div", { class: "scroll" }, table);
    this.element = html("section", { class: "panel table" }, this.bar, this.scroller);
    this.show();
  }

  sort(key) {
    const index = this.columns.findIndex((column) => column[1] === key);
    if (index < 0) return;
    const [head, isNumber] = [this.heads[index], Boolean(this.columns[index][2])];
    const before = head.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : isNumber && key !== "id";
    for (const other of this.heads) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const order = (a, b) => (isNumber ? a[key] - b[key] : (a[key] || "").localeCompare(b[key] || ""));
    this.rows.sort((a, b) => (descending ? order(b, a) : order(a, b)));
    this.show();
  }

  // Only the kernels with these ids, or all for null.
  choose(ids, label = "") {
    Object.assign(this, { chosen: ids && new Set(ids), label });
    this.show();
  }

  // Adds a box that keeps the rows which have every word in one of these fields.
  addSearch(keys) {
    for (const row of this.rows) row.text = [`#${row.id}`, ...keys.map((key) => row[key] ?? "")].join(" ").toLowerCase();
    const oninput = () => {
      this.words = this.input.value.toLowerCase().split(/\s+/).filter(Boolean);
      this.show();
    };
    this.input = html("input", { type: "search", placeholder: "Kernel, node, type or reason", "aria-label": "Find a kernel", oninput });
    this.bar.append(this.input);
  }

  // Highlights these kernels' rows, and scrolls to the first.
  select(ids) {
    this.selected = ids;
    for (const row of this.body.children) row.classList.toggle("selected", ids.includes(Number(row.dataset.row)));
    this.body.querySelector(`[data-row="${ids[0]}"]`)?.scrollIntoView({ block: "nearest" });
  }

  // Returns a function that brings back the present rows and their scrolling.
  capture() {
    const [{ chosen, label, words, selected }, { scrollTop }] = [this, this.scroller];
    return () => {
      Object.assign(this, { chosen, label, words, selected });
      this.input.value = words.join(" ");
      this.show();
      this.scroller.scrollTop = scrollTop;
    };
  }

  // The table is one stop for the Tab key, and the arrows move within it.
  press(event) {
    const row = event.target;
    const next = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[event.key];
    if (next) {
      [row.tabIndex, next.tabIndex] = [-1, 0];
      next.focus();
    } else if (event.key === "Enter" || event.key === " ") row.click();
    else return;
    event.preventDefault();
  }

  cell(row, [, key, format]) {
    if (format) return html("td", { class: "number" }, format(row[key]));
    const isJargon = key === "kind" || key === "type";
    const reason = key === "name" && row.reason && html("div", { class: "soft reason" }, row.reason);
    return html("td", { class: key, title: !isJargon && (row[key] || "") }, isJargon ? term(row[key] || "") : row[key], reason);
  }

  show() {
    const isWanted = (row) => (!this.chosen || this.chosen.has(row.id)) && this.words.every((word) => row.text.includes(word));
    const shown = this.rows.filter(isWanted).slice(0, MOST_ROWS);
    this.body.replaceChildren(...shown.map((row, index) => html("tr",
      { class: this.selected.includes(row.id) && "selected", "data-row": row.id, tabindex: index ? -1 : 0, onclick: () => this.onopen(row) },
      this.columns.map((column) => this.cell(row, column)))));
    const part = shown.length < this.rows.length ? `${shown.length} of ` : "";
    this.heading.textContent = `${this.title} (${part}${this.rows.length})${this.label ? ": " + this.label : ""}`;
  }
}

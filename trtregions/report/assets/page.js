// The page around the graphs: the answer, the findings and the tables.
const MOST_ROWS = 3000;
const MOST_CARDS = 200;

function header() {
  const [source, ...notes] = DATA.evidence;
  const left = html(
    "div", {},
    html("h1", {}, DATA.verdict ? DATA.verdict[0] : DATA.title),
    DATA.verdict && html("div", {}, DATA.verdict[1]),
    html("div", { class: DATA.mock ? "mock" : "soft" }, "Evidence: " + source),
    notes.map((note) => html("div", { class: "soft" }, note)),
  );
  const figures = (DATA.figures || []).map(([value, label]) => html("div", {}, html("b", {}, value), html("span", { class: "soft" }, label)));
  return html("header", {}, left, html("div", { class: "figures" }, figures));
}

function signalTable() {
  const row = (tag, [label, ...cells]) => html("tr", {}, html(tag, {}, label), cells.map((cell) => html(tag, { class: "number" }, cell)));
  return html("table", { class: "panel signals", width: "100%" }, row("th", ["", "A", "B"]), DATA.signals.map((cells) => row("td", cells)));
}

function card(kind, onclick, ...lines) {
  const button = html("button", { class: `card ${kind}` }, lines);
  button.addEventListener("click", () => {
    document.querySelector(".card.active")?.classList.remove("active");
    button.classList.add("active");
    onclick();
  });
  return button;
}

// Each click goes on to the finding's next node.
function findingCard(graph, finding) {
  const drawn = finding.nodes.filter((id) => graph.pane.nodes[id].anchor === id);
  const places = drawn.length ? drawn : finding.nodes;
  let next = 0;
  return card(
    `finding ${finding.severity}`, () => places.length && graph.reveal(places[next++ % places.length]),
    html("b", {}, `${finding.severity}: ${finding.code}`), html("span", { class: "soft" }, finding.cost),
    html("span", {}, finding.message), html("span", { class: "fix" }, "Fix: " + finding.fix),
  );
}

function kernelOps(pane, kernel) {
  const nodes = kernel.nodes.map((id) => pane.nodes[id]).filter((node) => node.working);
  return nodes.map((node) => node.mark || node.op).join(" ");
}

function changeCard(graphs, graph, id) {
  const kernel = graph.pane.kernels[id];
  const show = () => {
    graph.selectKernel(id, true);
    const other = graphs.find((g) => g !== graph);
    const names = new Set(kernel.nodes.map((node) => graph.pane.nodes[node].name));
    const twin = other.pane.nodes.findIndex((node, index) => node.anchor === index && names.has(node.name));
    if (twin >= 0) other.reveal(twin);
  };
  const facts = [kernel.precision, byteSize(kernel.bytes), milliseconds(kernel.ms)].filter(Boolean).join(" \u00b7 ");
  return card("changed", show, html("b", {}, kernelOps(graph.pane, kernel) || tail(kernel.name, 60)), html("span", { class: "soft" }, `#${id} \u00b7 ${facts}`));
}

function section(title, items, toCard) {
  const rest = items.length > MOST_CARDS && html("p", { class: "soft" }, `${items.length - MOST_CARDS} more are in the JSON report.`);
  return [html("h2", {}, `${title} (${items.length})`), ...items.slice(0, MOST_CARDS).map(toCard), rest];
}

function sidebar(graphs) {
  const parts = DATA.signals ? [signalTable()] : [];
  for (const graph of graphs) {
    const { letter, findings } = graph.pane;
    parts.push(...section(letter ? `Findings in ${letter}` : "Findings", findings, (f) => findingCard(graph, f)));
  }
  for (const graph of graphs) {
    const { letter, changed, mismatches } = graph.pane;
    const mismatchCard = (m) => card("mismatch", () => graph.reveal(m.nodes[0]), html("span", {}, `${m.count}\u00d7 ${m.text}`));
    if (changed) parts.push(...section(`Kernels only in ${letter}`, changed, (id) => changeCard(graphs, graph, id)));
    else parts.push(...section("Mismatches", mismatches, mismatchCard));
  }
  return html("aside", {}, parts);
}

function kernelTable(graph) {
  const { pane } = graph;
  const columns = [
    ["#", "id", String], ["Type", "type"], ["Precision", "precision"], ["Moves", "bytes", byteSize],
    pane.kernels.some((kernel) => kernel.ms !== null) && ["Time", "ms", milliseconds],
    ["Operators", "ops"], ["Layer", "name"],
  ].filter(Boolean);
  const rows = pane.kernels.map((kernel, id) => ({ ...kernel, id, ops: kernelOps(pane, kernel) }));
  const body = html("tbody");
  const cell = (row, [, key, format]) =>
    format ? html("td", { class: "number" }, format(row[key])) : html("td", { title: row[key] || "" }, row[key]);
  const go = (row) => () => { graph.selectKernel(row.id, true); graph.element.scrollIntoView({ block: "nearest" }); };
  const show = () => body.replaceChildren(
    ...rows.slice(0, MOST_ROWS).map((row) => html("tr", { onclick: go(row) }, columns.map((column) => cell(row, column)))));
  const heads = columns.map(([label, key, format]) => html("th", {
    class: format ? "number" : "",
    onclick: ({ target }) => {
      const before = target.getAttribute("aria-sort");
      const descending = before ? before === "ascending" : Boolean(format);
      for (const head of heads) head.removeAttribute("aria-sort");
      target.setAttribute("aria-sort", descending ? "descending" : "ascending");
      const order = (a, b) => (format ? a[key] - b[key] : (a[key] || "").localeCompare(b[key] || ""));
      rows.sort((a, b) => (descending ? order(b, a) : order(a, b)));
      show();
    },
  }, label));
  show();
  const count = rows.length > MOST_ROWS ? `first ${MOST_ROWS} of ${rows.length}` : rows.length;
  const table = html("table", { class: "kernels" }, html("thead", {}, html("tr", {}, heads)), body);
  return html("section", { class: "panel" }, html("h2", {}, `Kernels${pane.letter && " of " + pane.letter} (${count})`), html("div", { class: "scroll" }, table));
}

function histogram(pane) {
  const tallest = Math.max(...pane.histogram.map(([, count]) => count));
  const bars = pane.histogram.flatMap(([size, count]) => [
    html("span", { class: "number" }, size),
    html("span", {}, html("i", { style: `width:${(80 * count) / tallest}%` }), count),
  ]);
  return html("section", { class: "panel" }, html("h2", {}, "Regions by number of nodes"), html("div", { class: "histogram" }, bars));
}

const graphs = DATA.panes.map((pane) => new GraphPane(pane));
const arrangement = graphs.length > 1 ? "two" : "";
document.title = "trtregions: " + DATA.title;
document.body.append(
  header(),
  html("main", { class: arrangement }, sidebar(graphs), graphs.map((graph) => graph.element)),
  html("div", { class: `below ${arrangement}` }, !arrangement && histogram(DATA.panes[0]), graphs.map(kernelTable)),
);
for (const graph of graphs) graph.start();
document.querySelector(".card.changed")?.click();
for (const graph of graphs) graph.details.hidden = true;

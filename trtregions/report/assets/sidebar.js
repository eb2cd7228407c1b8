// The lists beside the graphs. `page` holds the graphs and the details.
const AT_FIRST = 8;

function signalTable() {
  const isEstimate = (label) => label.startsWith("Estimated");
  const row = (tag, [label, ...cells]) => html("tr", {}, html(tag, {}, label), cells.map((cell) =>
    html(tag, { class: isEstimate(label) ? "number estimated" : "number" }, isEstimate(label) && /^\d/.test(cell) ? "~" + cell : cell)));
  const [head, ...rows] = DATA.signals;
  return html("section", { class: "panel signals" }, html("table", {}, row("th", head), rows.map((cells) => row("td", cells))));
}

function findingSection(page, graph) {
  const toCard = (finding) => steppingCard((onclick) => findingCard(finding, onclick), page.details, graph.titled(finding.code), finding.places, (place) => {
    const homes = [...place.nodes, ...place.qdq].map((id) => graph.pane.nodes[id].kernel).filter((id) => id !== null);
    page.mark(graph, { ...place, kernels: place.kernels.length ? place.kernels : homes }, true);
    return describePlace(graph, place, finding);
  });
  return section(graph.pane.label ? graph.titled("findings") : "Findings", graph.pane.findings, toCard);
}

function changeCard(page, sides) {
  const [a, b] = sides;
  const [first, second] = page.graphs;
  const [graph, { nodes }] = a.nodes.length ? [first, a] : [second, b];
  const lead = graph.pane.nodes[nodes[0]];
  const name = lead ? `${a.nodes.length && b.nodes.length ? "" : "Conversions at "}${lead.op} ${lead.name}${nodes.length > 1 ? ` and ${nodes.length - 1} more` : ""}` : "Copies at the model's edge";
  const precision = a.precision && b.precision && (a.precision === b.precision ? `${a.precision} in both` : `${a.precision} \u2192 ${b.precision}`);
  const gain = a.ms - b.ms;
  const outcome = !gain ? "No change in time"
    : [`${(gain > 0 ? second : first).pane.label} is faster by `, duration(Math.abs(gain), DATA.changesMeasured)];
  const show = () => {
    page.details.show(page.graphs.map((own, side) => [
      html("h3", {}, own.titled(count(sides[side].kernels.length, "kernel")), sides[side].ms > 0 && [", ", duration(sides[side].ms, DATA.changesMeasured)]),
      sides[side].kernels.map((id) => html("p", {}, html("button", { class: "link", onclick: () => own.actions.kernel(id, true) }, kernelSummary(own.pane, id)))),
    ]));
    page.graphs.forEach((own, side) => {
      const twins = page.twinsOf(page.graphs[1 - side], sides[1 - side].nodes);
      own.mark({ kernels: sides[side].kernels, nodes: sides[side].nodes.length ? sides[side].nodes : twins }, true);
    });
  };
  // Only an edit has a side that ought to win.
  return card(`change ${!DATA.lists || !gain ? "" : gain > 0 ? "gain" : "loss"}`, show, html("b", {}, name),
    html("span", { class: "soft" }, dotted(precision, `${a.kernels.length} \u2192 ${count(b.kernels.length, "kernel")}`)),
    html("span", { class: "outcome" }, outcome));
}

function lossCard(page, { loss, saves, nodes, qdq }) {
  const [graph] = page.graphs;
  const readers = nodes.slice(0, 2).map((id) => graph.pane.nodes[id].name).join(", ") || "an output";
  const isWeight = qdq.every((id) => !graph.pane.nodes[id].working);
  const name = `${isWeight ? "Weight" : "Input"} of ${readers}`;
  const show = () => {
    page.details.show(html("h3", {}, name), describePlace(graph, { message: `Alone, it costs ${loss.toPrecision(2)} of accuracy.`, nodes, qdq }));
    page.mark(graph, { nodes, qdq }, true);
  };
  const saving = saves === null ? "" : saves ? [", saves ", duration(saves, false)] : ", saves no time";
  return card("pair", show, html("b", {}, name), html("span", {}, term("loss"), ` ${loss.toPrecision(2)}`, saving));
}

// Nodes go by name here, since an edit's are those of the model that it started from.
function editCard(page, { title, effect, reason, places }) {
  const [first, last] = [page.graphs[0], page.graphs.at(-1)];
  const named = (graph, names) => names.map((name) => graph.idOf(name)).filter((id) => id !== undefined);
  const pairList = ([label, pairs]) => {
    const graph = label === "Removed" ? first : last;
    const item = (names) => {
      const ids = named(graph, names);
      return html("li", {}, ids.length ? html("button", { class: "link", onclick: () => graph.actions.node(ids[0], true) }, names.join(", ")) : names.join(", "));
    };
    return [html("h2", {}, `${label} ${count(pairs.length, "pair")}`), html("ul", { class: "members pairs" }, pairs.map(item))];
  };
  const visit = ({ reason: why, effect: own, nodes, pairs = {} }) => {
    const { Removed = [], Bypassed = [], Added = [], Reused = [], Changed = [] } = pairs;
    const operators = (graph) => named(graph, nodes).filter((id) => !graph.pane.nodes[id].mark || !Object.keys(pairs).length);
    for (const graph of page.graphs) {
      const qdq = named(graph, [graph === last ? [Added, Reused] : [Removed, Bypassed], Changed].flat(Infinity));
      graph.mark({ nodes: operators(graph), qdq: qdq.length ? qdq : undefined }, true);
    }
    const shown = operators(last).length ? last : first;
    return [
      html("p", {}, why), own && html("p", { class: "effect" }, own), Object.entries(pairs).map(pairList),
      operators(shown).length > 0 && [html("h2", {}, count(operators(shown).length, "node")), nodeLinks(shown, operators(shown))],
    ];
  };
  const lines = [html("b", {}, title), html("span", { class: "effect" }, effect), html("span", {}, reason)];
  return steppingCard((onclick) => card("edit", onclick, lines), page.details, title, places, visit);
}

function sidebar(page) {
  const lists = Object.entries(DATA.lists || {}).filter(([, items]) => items.length);
  const findings = page.graphs.map((graph) => findingSection(page, graph));
  return html("aside", {},
    lists.map(([title, items]) => section(title, items, (item) => editCard(page, item), AT_FIRST, items.flatMap(({ places }) => places).length)),
    DATA.changes && section("Changes, largest first", DATA.changes, (sides) => changeCard(page, sides), AT_FIRST),
    findings,
    DATA.losses && section("Pairs by accuracy lost", DATA.losses, (loss) => lossCard(page, loss), AT_FIRST));
}

// One engine's graph: its toolbar, its colours, and what is marked in it.
const MARKS = ["selected", "culprit", "marked"];
const heat = (share) => `hsl(${45 - 40 * share} ${60 + 30 * share}% ${97 - 33 * share}%)`;

class GraphPane {
  // `actions` say what a click on a node, a pair, a kernel or the background does.
  constructor(pane, actionsFor, losses = null) {
    Object.assign(this, { pane, losses, scenes: new Map(), marked: [], kept: null, target: {} });
    this.actions = { ...actionsFor(this), unfold: (id) => this.actions.node(id, true) };
    this.viewport = new Viewport(`The graph of ${pane.model}`, this.actions.clear);
    this.canvas = this.viewport.canvas;
    this.legend = html("div", { class: "bar legend" });
    this.element = html("section", { class: "pane" }, this.toolbar(), this.canvas, this.legend);
  }

  titled(text) {
    return this.pane.label ? `${this.pane.label}: ${text}` : text;
  }

  idOf(name) {
    this.ids ??= new Map(this.pane.nodes.map((node, id) => [node.name, id]));
    return this.ids.get(name);
  }

  toolbar() {
    const { pane } = this;
    const search = new Search(pane, ({ kind, id }) => this.actions[kind](id, true));
    const toggle = (name, onchange) => html("input", { type: "checkbox", class: `${name}-toggle`, onchange });
    const switched = (name) => toggle(name, ({ target }) => this.canvas.classList.toggle(`with-${name}`, target.checked));
    this.foldBox = toggle("fold", () => this.start(this.foldBox.checked));
    [this.extraBox, this.regionBox] = [switched("extra"), switched("region")];
    const colours = [this.losses && "accuracy lost", "precision", pane.time.basis && "time"].filter(Boolean);
    this.colour = html("select", { "aria-label": "Colour by", onchange: () => this.paint() },
      colours.map((name) => html("option", { value: name }, `Colour: ${name}`)));
    this.filterButton = html("button", { class: "filter", hidden: "", onclick: () => this.onunfilter() });
    const button = (label, title, onclick) => html("button", { title, "aria-label": title, onclick }, label);
    return html("div", { class: "bar" },
      pane.label && html("b", { class: "name", title: pane.model }, this.titled(tail(pane.model, 48))),
      search.input, search.counter, this.colour, this.filterButton,
      pane.folded && pane.full && html("label", { title: "Fold repeated blocks" }, this.foldBox, " Fold"),
      !pane.label && html("label", { title: "Show constants and shape arithmetic as small squares" }, this.extraBox, " Constants"),
      DATA.regions && html("label", {}, this.regionBox, " ", term("region", "Regions")),
      html("span", { class: "zoom" },
        button("+", "Zoom in", () => this.viewport.zoom(1.3)), button("\u2212", "Zoom out", () => this.viewport.zoom(1 / 1.3)),
        button("Fit", "Show the whole graph", () => this.scene && this.viewport.frame([[0, 0, ...this.scene.layout.size]]))));
  }

  start(folded = true) {
    this.draw(folded);
    if (this.scene) this.viewport.showTop(this.scene.layout);
    this.mark(this.target, true);
  }

  // Returns a function that brings back the present folding, marks and view.
  capture() {
    const [folded, { target }, { view }] = [this.foldBox.checked, this, this.viewport];
    return () => {
      this.draw(folded);
      this.mark(target, false);
      this.viewport.move(view);
    };
  }

  draw(folded) {
    const { pane } = this;
    const layout = (folded && pane.folded) || pane.full || pane.folded;
    if (!layout) {
      const message = `Even when folded, the graph has more than ${DATA.maxNodes} nodes. Use trtregions draw --around NODE.`;
      this.viewport.stage.replaceChildren(svg("text", { x: 300, y: 40 }, message));
      return;
    }
    if (!this.scenes.has(layout)) this.scenes.set(layout, new Scene(pane, layout, this.actions));
    this.scene = this.scenes.get(layout);
    this.foldBox.checked = layout === pane.folded;
    this.viewport.stage.replaceChildren(this.scene.element);
    this.paint();
  }

  // Each kernel's value under the chosen colouring, or null for the colours of precisions.
  values() {
    const { kernels, time } = this.pane;
    if (this.colour.value === "time") return kernels.map((kernel) => kernelMs(kernel, time) || 0);
    if (this.colour.value === "precision") return null;
    const readers = (kernel) => kernel.nodes.filter((id) => !this.pane.nodes[id].mark);
    return kernels.map((kernel) => readers(kernel).reduce((sum, id) => sum + (this.losses.get(id) || 0), 0));
  }

  paint() {
    const [values, { kernels, nodes }] = [this.values(), this.pane];
    const most = values && values.reduce((a, b) => Math.max(a, b), 0);
    const isLeftOut = (id) => Boolean(this.kept) && !this.kept.has(id);
    for (const [id, { shape }] of this.scene?.kernels || []) {
      shape.setAttribute("fill", values ? heat(values[id] / most || 0) : colourOf(kernels[id].precision));
      shape.classList.toggle("dim", isLeftOut(id));
    }
    for (const [id, places] of this.scene?.nodes || []) {
      for (const { shape } of places) shape.classList.toggle("dim", isLeftOut(nodes[nodes[id].anchor]?.kernel));
    }
    this.canvas.classList.toggle("heat", Boolean(values));
    this.legend.replaceChildren(...this.legendItems(most));
  }

  legendItems(most) {
    const { kernels, changed, time } = this.pane;
    const item = (kind, label, style = false) => html("span", {}, html("i", { class: `swatch ${kind}`, style }), label);
    const precisions = [...new Set(kernels.map((kernel) => kernel.precision))].filter((p) => p in DATA.colours);
    const top = this.colour.value === "time" ? duration(most, time.basis === "profile") : most?.toPrecision(2);
    const scale = `background:linear-gradient(90deg,${heat(0)},${heat(0.5)},${heat(1)})`;
    return [
      ...(most === null ? precisions.map((p) => item("", p, `background:${colourOf(p)}`)) : [item("scale", ["0 to ", top], scale)]),
      item("pair", term("Q/DQ")), item("flagged", "finding"), changed.length > 0 && item("changed", "changed"),
      kernels.some((kernel) => kernel.predicted) && item("predicted", term("predicted")),
    ].filter(Boolean);
  }

  // Dims all but these kernels, and goes to the slowest of them. Null shows all again.
  filter(ids, label) {
    this.kept = ids && new Set(ids);
    this.filterButton.hidden = !ids;
    this.filterButton.textContent = ids ? `${label}: ${count(ids.length, "kernel")} \u00d7` : "";
    this.paint();
    const ms = (id) => kernelMs(this.pane.kernels[id], this.pane.time) || 0;
    if (ids?.length) this.goTo({ kernels: [ids.reduce((a, b) => (ms(b) > ms(a) ? b : a))] });
  }

  // A target has nodes, Q/DQ nodes, kernels, regions and a tensor, each optional.
  mark(target, go) {
    this.target = target;
    for (const shape of this.marked) shape.classList.remove(...MARKS);
    this.marked = [];
    this.canvas.classList.toggle("focused", Boolean(target.qdq));
    if (go) this.goTo(target);
    if (!this.scene) return;
    const add = (name, found) => found.forEach(({ shape }) => { shape.classList.add(name); this.marked.push(shape); });
    add("selected", [...this.shapesOf(target.nodes), ...this.framesOf(target.kernels)]);
    add("culprit", this.pairShapes(target));
    add("marked", [...this.linesOf(target), ...this.scene.regions.filter(({ id }) => target.regions?.includes(id))]);
  }

  goTo(target) {
    const { nodes } = this.pane;
    const ids = [...(target.nodes || []), ...(target.qdq || [])];
    if (!this.scene) return;
    const isHidden = ids.some((id) => !this.scene.nodes.has(id) && nodes[id].anchor !== null)
      || this.framesOf(target.kernels).length < (target.kernels || []).length;
    if (isHidden && this.foldBox.checked && this.pane.full) this.draw(false);
    if (this.shapesOf(ids).some(({ shape }) => shape.matches(".extra"))) {
      this.extraBox.checked = true;
      this.canvas.classList.add("with-extra");
    }
    // Where not all fit, the first ones count.
    const kernels = this.framesOf(target.kernels);
    const own = [...kernels.slice(0, 1), ...this.shapesOf(target.nodes), ...this.pairShapes(target), ...this.linesOf(target), ...kernels.slice(1)];
    const found = own.length ? own : this.shapesOf(ids.map((id) => nodes[id].anchor));
    if (found.length) this.viewport.frame(found.map(({ box }) => box));
  }

  shapesOf(ids = []) {
    return ids.flatMap((id) => this.scene.nodes.get(id) || []);
  }

  framesOf(ids = []) {
    return ids.map((id) => this.scene.kernels.get(id)).filter(Boolean);
  }

  // Where a pair is missing, the pairs that a finding names are only its neighbours.
  pairShapes({ qdq, tensor }) {
    return (tensor ?? null) === null ? this.shapesOf(qdq) : [];
  }

  // The edges that a finding is about: of its tensor, else of its pairs, else between its nodes.
  linesOf({ nodes = [], qdq, tensor = null }) {
    if (!qdq) return [];
    const ends = new Set(nodes.map((id) => `n${id}`));
    const tests = [
      ([, head, , tensors]) => tensors[0] === tensor && ends.has(head),
      ([, , marks]) => marks.some((id) => qdq.includes(id)),
      ([from, head]) => ends.has(from) && ends.has(head),
      ([, head]) => !qdq.length && head === `n${nodes[0]}`,
    ];
    const found = tests.map((test) => this.scene.lines.filter(({ edges }) => edges.some((i) => test(this.pane.edges[i]))));
    return found.find((lines) => lines.length) || [];
  }
}

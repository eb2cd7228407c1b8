// One model's graph: drawing, pan and zoom, search, and the details of a node.
class GraphPane {
  constructor(pane) {
    this.pane = pane;
    this.view = { x: 0, y: 0, scale: 1 };
    this.scene = svg("g", { class: "scene" });
    this.canvas = svg("svg", { class: "canvas" }, this.arrowhead(), this.scene);
    this.details = html("div", { class: "details", hidden: "" });
    this.extras = new Map();
    pane.nodes.forEach((node, id) => {
      if (node.working || node.anchor === null) return;
      if (!this.extras.has(node.anchor)) this.extras.set(node.anchor, []);
      this.extras.get(node.anchor).push(id);
    });
    this.element = html("section", { class: "pane" }, this.toolbar(), this.canvas, this.details, this.legend());
    this.listen();
  }

  arrowhead() {
    const size = { markerWidth: 6, markerHeight: 6, refX: 5, refY: 3, orient: "auto" };
    const shape = svg("path", { d: "M0,0.5L5,3L0,5.5z", fill: "#7a8494" });
    return svg("defs", {}, svg("marker", { id: "arrow" + this.pane.letter, ...size }, shape));
  }

  toolbar() {
    const { pane } = this;
    this.counter = html("span", { class: "soft matches" });
    const search = html("input", {
      type: "search",
      placeholder: "Find a node",
      "aria-label": "Find a node by name",
      oninput: () => this.find(search.value, 0),
      onkeydown: (event) => event.key === "Enter" && this.find(search.value, event.shiftKey ? -1 : 1),
    });
    this.foldBox = html("input", { type: "checkbox", class: "fold-toggle", onchange: () => this.start(this.foldBox.checked) });
    this.foldBox.disabled = !(pane.folded && pane.full);
    this.extraBox = html("input", {
      type: "checkbox",
      class: "extra-toggle",
      onchange: () => this.canvas.classList.toggle("everything", this.extraBox.checked),
    });
    const button = (label, title, onclick) => html("button", { title, onclick }, label);
    return html(
      "div", { class: "bar" },
      pane.letter && html("b", { title: pane.model }, `${pane.letter}: ${tail(pane.model, 44)}`),
      search, this.counter,
      html("label", {}, this.foldBox, " Fold repeats"),
      html("label", {}, this.extraBox, " Weights and shapes"),
      html("span", {},
        button("+", "Zoom in", () => this.zoom(1.3)), " ",
        button("\u2212", "Zoom out", () => this.zoom(1 / 1.3)), " ",
        button("Fit", "Show the whole graph", () => this.fit())),
    );
  }

  legend() {
    const item = (label, attributes) => html("span", {}, html("i", attributes), label);
    const precisions = [...new Set(this.pane.kernels.map((kernel) => kernel.precision))].filter((p) => p in DATA.colours);
    const kinds = this.pane.changed ? { changed: "changed kernel" } : { region: "region", wrong: "mismatch" };
    return html(
      "div", { class: "bar legend" },
      precisions.map((p) => item(`${p} kernel`, { class: "swatch", style: `background:${colourOf(p)}` })),
      Object.entries({ ...kinds, flagged: "finding", pair: "Q/DQ" }).map(([kind, label]) => item(label, { class: `swatch ${kind}` })),
    );
  }

  start(folded = true) {
    this.draw(folded);
    if (!this.layout) return;
    const top = Object.values(this.layout.boxes).reduce((a, b) => (b[1] < a[1] ? b : a), [0, Infinity, 0, 0]);
    const width = this.canvas.clientWidth;
    const scale = Math.max(0.7, Math.min(1.1, width / (this.layout.size[0] + 40)));
    const middle = this.layout.size[0] * scale < width ? this.layout.size[0] / 2 : top[0] + top[2] / 2;
    this.move({ x: width / 2 - middle * scale, y: 16, scale });
  }

  draw(folded) {
    const { pane } = this;
    const layout = (this.layout = (folded && pane.folded) || pane.full || pane.folded);
    this.foldBox.checked = Boolean(layout) && layout === pane.folded;
    this.shapes = new Map();
    if (!layout) {
      const message = `The graph has more than ${DATA.maxNodes} nodes even when folded. Use trtregions draw --around NODE.`;
      this.scene.replaceChildren(svg("text", { x: 300, y: 40 }, message));
      return;
    }
    const [changed, wrong] = [new Set(pane.changed), new Set(pane.wrong)];
    const marks = [];
    this.scene.replaceChildren(
      svg("g", {}, layout.kernels.map(([id, ...box]) => this.kernelShape(id, box, changed.has(id)))),
      svg("g", {}, pane.changed ? [] : layout.regions.map(([, kernel, ...box]) =>
        rectangle(box, { class: wrong.has(kernel) ? "region wrong" : "region", rx: 6 }))),
      svg("g", {}, layout.edges.map(([points, onEdge]) => this.edgeShape(points, onEdge, marks))),
      svg("g", {}, Object.entries(layout.boxes).map(([key, box]) => this.boxShape(key[0], Number(key.slice(1)), box))),
      svg("g", {}, marks),
    );
  }

  kernelShape(id, box, isChanged) {
    const kernel = this.pane.kernels[id];
    const caption = [`#${id}`, tail((kernel.type || "").replace("Convolution", "Conv"), 14), kernel.precision, milliseconds(kernel.ms)].filter(Boolean).join(" \u00b7 ");
    const look = { class: isChanged ? "kernel changed" : "kernel", rx: 8, fill: colourOf(kernel.precision) };
    return svg(
      "g", {},
      rectangle(box, { ...look, onclick: () => this.selectKernel(id, false) }),
      svg("text", { class: "caption", x: box[0] + 7, y: box[1] + 13 }, caption),
    );
  }

  edgeShape(points, onEdge, marks) {
    if (points.length < 8) return null;
    const path = `M${points.slice(0, 2)}C${points.slice(2)}`;
    const pair = onEdge.filter((id) => this.pane.nodes[id].mark);
    if (pair.length) {
      const [x, y] = markPlace(points);
      const flagged = pair.some((id) => this.pane.nodes[id].flagged);
      const mark = svg(
        "g", { class: flagged ? "mark flagged" : "mark", onclick: () => this.select(pair[0]) },
        rectangle([x - 16, y - 6, 32, 12], { rx: 6 }),
        svg("text", { x, y: y + 3 }, [...new Set(pair.map((id) => this.pane.nodes[id].mark))].join("/")),
      );
      for (const id of onEdge) this.shapes.set(id, [mark, [x, y, 0, 0]]);
      marks.push(mark);
    }
    return svg("path", { class: "edge", d: path, "marker-end": `url(#arrow${this.pane.letter})` });
  }

  boxShape(kind, id, box) {
    const line = (text, dy, name) => svg("text", { class: name, x: box[0] + box[2] / 2, y: box[1] + dy }, text);
    if (kind === "i" || kind === "o") {
      const name = (kind === "i" ? this.pane.inputs : this.pane.outputs)[id];
      return svg("g", { class: "port" }, rectangle(box, { rx: 12 }), line(tail(name, 21), 16, ""));
    }
    if (kind === "f") {
      const [first, repeats, period] = this.layout.folds[id];
      return svg(
        "g", { class: "fold", onclick: () => this.reveal(first) },
        rectangle([box[0] + 4, box[1] + 4, box[2], box[3]], { rx: 8 }), rectangle(box, { rx: 8 }),
        line(`${repeats} more of the ${period} nodes above`, 19, "op"), line("click to unfold", 34, "small"),
      );
    }
    const node = this.pane.nodes[id];
    const classes = ["node", node.kernel === null && "idle", node.flagged && "flagged"].filter(Boolean).join(" ");
    const shape = svg(
      "g", { class: classes, "data-node": id, onclick: () => this.select(id) },
      svg("title", {}, node.name), rectangle(box, { rx: 5 }),
      line(tail(node.op, 24), 14, "op"), line(tail(node.name, 32), 27, "small"),
    );
    this.shapes.set(id, [shape, box]);
    return svg("g", {}, shape, (this.extras.get(id) || []).map((extra, index) => this.extraShape(extra, index, box)));
  }

  extraShape(id, index, box) {
    const node = this.pane.nodes[id];
    const place = [box[0] - 9 - 8 * Math.floor(index / 4), box[1] + 2 + 8 * (index % 4), 6, 6];
    const look = { class: node.mark ? "extra quantizer" : "extra", rx: 1.5, onclick: () => this.select(id) };
    const shape = rectangle(place, look, svg("title", {}, `${node.op} ${node.name}`));
    this.shapes.set(id, [shape, place]);
    return shape;
  }

  listen() {
    let last = null;
    this.canvas.addEventListener("pointerdown", (event) => { last = event; this.dragged = 0; });
    window.addEventListener("pointerup", () => { last = null; });
    window.addEventListener("pointermove", (event) => {
      if (!last) return;
      const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
      this.dragged += Math.abs(dx) + Math.abs(dy);
      this.move({ ...this.view, x: this.view.x + dx, y: this.view.y + dy });
      last = event;
    });
    // The end of a drag is no click.
    this.canvas.addEventListener("click", (event) => {
      if (this.dragged > 4) event.stopPropagation();
      else if (event.target === this.canvas) this.details.hidden = true;
    }, true);
    this.canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const frame = this.canvas.getBoundingClientRect();
      this.zoom(Math.exp(-event.deltaY / 500), event.clientX - frame.left, event.clientY - frame.top);
    }, { passive: false });
  }

  move(view) {
    this.view = view;
    this.scene.setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const scale = Math.min(4, Math.max(0.005, this.view.scale * factor));
    const applied = scale / this.view.scale;
    this.move({ x: x - (x - this.view.x) * applied, y: y - (y - this.view.y) * applied, scale });
  }

  fit() {
    if (!this.layout) return;
    const [width, height] = this.layout.size;
    const scale = Math.min(1.1, (this.canvas.clientWidth - 20) / width, (this.canvas.clientHeight - 20) / height);
    this.move({ x: (this.canvas.clientWidth - width * scale) / 2, y: 10, scale });
  }

  find(text, step) {
    const wanted = text.trim().toLowerCase();
    const nodes = this.pane.nodes;
    const order = (id) => (nodes[id].name.toLowerCase() === wanted ? 0 : nodes[id].working ? 1 : 2);
    const found = wanted ? [...nodes.keys()].filter((id) => nodes[id].name.toLowerCase().includes(wanted)) : [];
    found.sort((a, b) => order(a) - order(b));
    this.match = step && found.length ? (this.match + step + found.length) % found.length : 0;
    this.counter.textContent = found.length ? `${this.match + 1} of ${found.length}` : wanted ? "no match" : "";
    if (found.length) this.reveal(found[this.match]);
  }

  reveal(id) {
    const node = this.pane.nodes[id];
    if (!this.shapes.has(id) && this.layout === this.pane.folded && this.pane.full) this.draw(false);
    if (!node.working && !this.extraBox.checked) this.extraBox.click();
    const [, box] = this.shapes.get(id) || this.shapes.get(node.anchor) || [];
    if (box) {
      const scale = Math.max(this.view.scale, 0.9);
      const free = this.canvas.clientWidth - (this.pane.letter ? 0 : 300);
      const [x, y] = [box[0] + box[2] / 2, box[1] + box[3] / 2];
      this.move({ x: free / 2 - x * scale, y: this.canvas.clientHeight * 0.4 - y * scale, scale });
    }
    this.select(id);
  }

  selectKernel(id, go) {
    const { nodes } = this.pane.kernels[id];
    const drawn = nodes.find((node) => this.pane.nodes[node].anchor === node) ?? nodes[0];
    if (drawn === undefined) this.describe(`Kernel #${id}`, [...this.kernelRows(id), ["Nodes", "none: the compiler added it"]]);
    else if (go) this.reveal(drawn);
    else this.select(drawn);
  }

  select(id) {
    const node = this.pane.nodes[id];
    this.selected?.classList.remove("selected");
    [this.selected] = this.shapes.get(id) || [];
    this.selected?.classList.add("selected");
    const rows = [["Operator", node.op], ["Inputs", node.in.join(", ")], ["Outputs", node.out.join(", ")], ["Fate", node.fate]];
    if (node.kernel !== null) rows.push(...this.kernelRows(node.kernel));
    if (node.region !== null) {
      const [pattern, size, rules] = this.pane.regions[node.region];
      rows.push(["Region", `${node.region} (${size} nodes, pattern ${pattern})`]);
      rows.push(...rules.map((rule) => ["Rule", `${rule}: ${this.pane.reasons[rule]}`]));
    }
    this.describe(node.name, rows);
  }

  kernelRows(id) {
    const kernel = this.pane.kernels[id];
    return [
      ["Kernel", `#${id} ${tail(kernel.name, 110)}`],
      ["Precision", kernel.precision || "unknown"],
      ["Moves", byteSize(kernel.bytes) || "unknown"],
      ["Time", milliseconds(kernel.ms) || "not measured"],
    ];
  }

  describe(title, rows) {
    const entries = rows.flatMap(([key, value]) => [html("dt", {}, key), html("dd", {}, value)]);
    this.details.replaceChildren(html("b", {}, title), html("dl", {}, entries));
    this.details.hidden = false;
  }
}

function rectangle([x, y, width, height], attributes, ...children) {
  return svg("rect", { x, y, width, height, ...attributes }, ...children);
}

// A point just past the gap below a node's kernel, on the edge's first Bezier segment.
function markPlace(points) {
  const at = (t) => [0, 1].map((i) =>
    (1 - t) ** 3 * points[i] + 3 * t * (1 - t) * ((1 - t) * points[2 + i] + t * points[4 + i]) + t ** 3 * points[6 + i]);
  let t = 0;
  while (t < 0.6 && Math.abs(at(t)[1] - points[1]) < 21) t += 0.02;
  return at(t);
}

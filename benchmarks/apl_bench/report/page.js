// Draws the page's figures with Plotly, from the JSON in each, and lets the reader pick the rows of a part.
"use strict";

const CONFIG = { responsive: true, displayModeBar: false, showTips: false, typesetMath: false };
const FONT = "system-ui, sans-serif";
const SYMBOLS = {
  o: "circle", s: "square", "^": "triangle-up", D: "diamond", v: "triangle-down", P: "cross", X: "x", "*": "star",
  "<": "triangle-left", ">": "triangle-right", p: "pentagon",
};
const GLYPHS = { o: "●", s: "■", "^": "▲", D: "◆", v: "▼", P: "✚", X: "✖", "*": "★", "<": "◀", ">": "▶", p: "⬟" };
const DASHES = { solid: "", dash: "5 2", dot: "1.5 2", dashdot: "6 2 1.5 2", longdash: "9 3" };
const AXIS = { gridcolor: "#ececec", zeroline: false, automargin: true, fixedrange: true };

// Plotly reads tags in a text, and names come from users.
const plain = (text) => text.replace(/[&<>]/g, (sign) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[sign]);

// Cut the middle out of a name until it fits a width in pixels.
function shorten(text, width) {
  const signs = [...text], pen = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: `12px ${FONT}` });
  for (let half = Math.min(signs.length >> 1, 60); half > 1 && pen.measureText(text).width > width; half--) {
    text = [...signs.slice(0, half), "…", ...signs.slice(-half)].join("");
  }
  return text;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function marker(look) {
  const color = look.is_hollow ? "white" : look.colour;
  return { symbol: SYMBOLS[look.marker] ?? "circle", size: 7, color, line: { color: look.colour, width: 1 } };
}

function layout(more) {
  const font = { family: FONT, size: 12, color: "#1a1a1a" };
  const hoverlabel = { bgcolor: "rgba(255, 255, 255, .92)", bordercolor: "#bbb", namelength: -1, font };
  return { font, hoverlabel, showlegend: false, dragmode: false, margin: { l: 8, r: 8, t: 8, b: 8 }, ...more };
}

function drawLines(box, plot, panel, hidden) {
  const lines = panel.lines.filter(([label]) => !hidden.has(label));
  const bands = [], traces = [], number = `.${plot.digits}f`, room = box.clientWidth - 180;
  const where = new Set(lines.map(([, line]) => line.x.join())).size > 1 ? " at %{x:,.0f}" : ""; // budgets may differ
  const trace = (label, more) => {
    const { colour, dash } = plot.looks.get(label);
    return { name: plain(shorten(label, room)), line: { color: colour, dash, width: 1.6 }, ...more };
  };
  for (const [label, { x, y, half }] of lines.toReversed()) {
    const look = plot.looks.get(label), known = [...x.keys()].filter((i) => y[i] !== null && half[i] !== null);
    const hovertemplate = `%{y:${number}}` + (known.length ? ` ± %{customdata:${number}}` : "") + where;
    const dots = { ...marker(look), maxdisplayed: 12 };
    traces.push(trace(label, { x, y, customdata: half, hovertemplate, mode: "lines+markers", marker: dots }));
    if (known.length && lines.length <= plot.max_bands) {
      const edge = [...known.map((i) => [x[i], y[i] + half[i]]), ...known.toReversed().map((i) => [x[i], y[i] - half[i]])];
      const shade = { mode: "none", fill: "toself", fillcolor: `${look.colour}24`, hoverinfo: "skip" };
      bands.push({ x: edge.map((point) => point[0]), y: edge.map((point) => point[1]), ...shade });
    }
  }
  const everyX = [...new Set(panel.lines.flatMap(([, line]) => line.x))].sort((a, b) => a - b);
  for (const [label, level] of panel.levels.filter(([label]) => !hidden.has(label))) {
    traces.push(trace(label, { x: everyX, y: everyX.map(() => level), mode: "lines", hovertemplate: `%{y:${number}}` }));
  }
  const xaxis = { ...AXIS, title: { text: plot.x_label }, hoverformat: ",.0f", spikethickness: 1, spikedash: "solid" };
  if (everyX.at(-1) - everyX[0] < 8) xaxis.dtick = 1; // there is no half round
  xaxis.unifiedhovertitle = { text: `${plot.x_label}: %{x:,.0f}` };
  const yaxis = { ...AXIS, title: { text: plain(panel.y_label) } };
  const hover = { hovermode: "x unified", hoversort: "value descending", hoverdistance: -1 };
  return Plotly.react(box, [...bands, ...traces], layout({ xaxis, yaxis, ...hover }), CONFIG);
}

function drawIntervals(box, plot, panel) {
  const number = (value) => value.toFixed(panel.digits), room = 0.4 * box.clientWidth;
  const labels = [...plot.looks.keys()];
  const traces = panel.intervals.map(([label, [value, low, high]]) => {
    const look = plot.looks.get(label), place = labels.indexOf(label);
    const error_x = { array: [high - value], arrayminus: [value - low], color: look.colour, width: 0, thickness: 2.5 };
    const hovertext = `${plain(shorten(label, room))}<br>${number(value)} (${number(low)} to ${number(high)})`;
    return { x: [value], y: [place], error_x, hovertext, hoverinfo: "text", mode: "markers", marker: marker(look) };
  });
  const ticktext = labels.map((label) => plain(shorten(label, room)));
  const yaxis = { ...AXIS, ticktext, tickvals: [...ticktext.keys()], range: [ticktext.length - 0.5, -0.5] };
  const rule = { type: "line", x0: panel.rule, x1: panel.rule, yref: "paper", y0: 0, y1: 1, line: { width: 1, dash: "dot" } };
  const shapes = panel.rule === null ? [] : [rule];
  return Plotly.react(box, traces, layout({ xaxis: AXIS, yaxis, shapes, hovermode: "y" }), CONFIG);
}

function sample({ colour, marker, dash, is_hollow }) {
  const holder = document.createElement("template"); // a look holds nothing of a user's
  holder.innerHTML = `<svg width="28" height="14" aria-hidden="true" stroke="${colour}">
    <path d="M0 7H28" stroke-width="1.6" stroke-dasharray="${DASHES[dash]}"/>
    <text x="14" y="10.5" font-size="10" text-anchor="middle" fill="${is_hollow ? "white" : colour}">${GLYPHS[marker] ?? ""}&#xFE0E;</text></svg>`;
  return holder.content;
}

// A panel is drawn when it comes near the screen, since a grid's report can have hundreds.
const painters = new Map(), stale = new Set(), near = new Set();
const paint = (box) => stale.delete(box) && painters.get(box)();
const repaint = (box) => stale.add(box) && near.has(box) && paint(box);
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) isIntersecting ? near.add(target) && paint(target) : near.delete(target);
}, { rootMargin: "400px" });
addEventListener("beforeprint", () => [...stale].forEach(paint));

for (const part of document.querySelectorAll("section")) {
  const hidden = new Set(), ticks = [], boxes = [];
  const pick = (labels, isShown) => {
    for (const label of labels) isShown ? hidden.delete(label) : hidden.add(label);
    for (const tick of ticks) tick.checked = !hidden.has(tick.value);
    boxes.forEach(repaint);
  };
  for (const holder of part.querySelectorAll(".plot")) {
    const plot = JSON.parse(holder.dataset.plot), hasLines = "x_label" in plot;
    plot.looks = new Map(plot.looks);
    if (hasLines) {
      const labels = [...plot.looks.keys()];
      const choices = labels.map((label) => {
        const tick = element("input", { type: "checkbox", checked: true, value: label, ariaLabel: label });
        tick.onchange = () => pick([label], tick.checked);
        ticks.push(tick);
        return element("label", {}, tick, sample(plot.looks.get(label)), label);
      });
      const button = (text, isShown) => element("button", { onclick: () => pick(labels, isShown) }, text);
      const picker = { className: "picker", ariaLabel: "Rows to show" };
      const hasBands = plot.panels.some((panel) => panel.lines.some(([, line]) => line.half.some(Number.isFinite)));
      const advice = hasBands && labels.length > plot.max_bands ? ` Pick up to ${plot.max_bands} agents to see their bands.` : "";
      const help = element("span", {}, `Point at a curve, or tap it, for its values.${advice}`);
      holder.append(element("fieldset", picker, ...choices, button("All", true), button("None", false), help));
    }
    const panels = plot.panels.map((panel) => {
      const box = element("div", { role: "img", ariaLabel: panel.title });
      box.style.height = `${hasLines ? Math.max(300, 20 * plot.looks.size + 60) : 24 * plot.looks.size + 45}px`;
      painters.set(box, () => (hasLines ? drawLines : drawIntervals)(box, plot, panel, hidden));
      if (hasLines) boxes.push(box);
      stale.add(box);
      watcher.observe(box);
      return element("div", { className: "panel" }, element("p", {}, panel.title), box);
    });
    holder.append(element("div", { className: "panels" }, ...panels));
  }
}

// A table that is wider than the screen is shown as several, each with the rows' names and the columns that fit.
function splitWideTables() {
  for (const piece of document.querySelectorAll(".piece")) piece.remove();
  for (const table of document.querySelectorAll("table:not(.matrix)")) {
    table.hidden = false;
    const [names, ...widths] = [...(table.rows[0]?.cells ?? [])].map((cell) => cell.offsetWidth);
    const room = table.parentElement.clientWidth;
    if (table.offsetWidth <= room) continue;
    const blocks = [];
    let used = Infinity;
    widths.forEach((width, index) => {
      used += width + 1; // widths are rounded
      if (used > room) {
        blocks.push([0]);
        used = names + width + 2;
      }
      blocks.at(-1).push(index + 1);
    });
    for (const block of blocks) {
      const piece = table.cloneNode(true);
      piece.classList.add("piece");
      for (const row of piece.rows) row.replaceChildren(...block.map((index) => row.cells[index]));
      table.before(piece);
    }
    table.hidden = true;
  }
}
let lastWidth = innerWidth; // a phone also resizes the page when its address bar slides away
addEventListener("resize", () => lastWidth !== (lastWidth = innerWidth) && splitWideTables());
splitWideTables();

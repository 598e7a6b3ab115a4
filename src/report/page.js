// What the report does when pointed at. Names only ever become text nodes, never markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const layerName = (index) => data.names[index] || "(no layer)";
const ROWS_AT_ONCE = 100;

function formatBytes(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  let unit = -1;
  for (; bytes >= 1024; bytes /= 1024) unit++;
  return `${bytes.toFixed(bytes < 10 ? 2 : 1)} ${"KMGTPE"[unit]}iB`;
}

function element(tag, children = [], className = "") {
  const result = document.createElement(tag);
  result.append(...children);
  if (className) result.className = className;
  return result;
}

// What is alive

const slider = byId("step");
const firstRun = new Map();
data.steps.forEach((op, step) => firstRun.has(op) || firstRun.set(op, step));

function aliveAt(step) {
  const layers = new Map();
  const add = (layer, role, bytes) => {
    if (!layers.has(layer)) {
      layers.set(layer, { layer, bytes: 0, count: 0, most: 0, roles: data.roles.map(() => 0) });
    }
    const entry = layers.get(layer);
    entry.bytes += bytes;
    entry.roles[role] += bytes;
    return entry;
  };
  for (const [first, last, bytes, role, layer, name] of data.holdings) {
    if (step < first || step > last) continue;
    const entry = add(layer, role, bytes);
    entry.count++;
    if (bytes > entry.most) Object.assign(entry, { most: bytes, largest: data.names[name] });
  }
  const [, layer, workspace] = data.ops[data.steps[step]];
  if (workspace > 0) add(layer, data.roles.indexOf("workspace"), workspace);
  return [...layers.values()].sort((left, right) => right.bytes - left.bytes);
}

function aliveRow(name, entry, most) {
  const bars = entry.roles.map((bytes, role) => {
    const bar = element("i", [], `role${role}`);
    bar.style.width = `${(99 * bytes) / most}%`;
    return bar;
  });
  return element("tr", [
    element("td", [name]),
    element("td", [formatBytes(entry.bytes)]),
    element("td", bars, "bars"),
    element("td", [entry.count]),
    element("td", [entry.largest ?? ""], "name optional"),
  ]);
}

function sumOf(entries) {
  const total = (part) => entries.reduce((sum, entry) => sum + part(entry), 0);
  return {
    bytes: total((entry) => entry.bytes),
    count: total((entry) => entry.count),
    roles: data.roles.map((_, role) => total((entry) => entry.roles[role])),
  };
}

function showStep(step) {
  slider.value = step;
  const op = data.steps[step];
  const measured = data.measured[step] ? `, ${formatBytes(data.measured[step])} measured` : "";
  byId("position").textContent =
    `Step ${step + 1} of ${data.steps.length}: ${formatBytes(data.memory[step])}${measured}, ` +
    `${firstRun.get(op) === step ? "running" : "recomputing"} ${data.names[data.ops[op][0]]}`;

  const alive = aliveAt(step);
  const roles = sumOf(alive).roles.map((bytes, role) =>
    element("span", [element("i", [], `role${role}`), `${data.roles[role]} ${formatBytes(bytes)}`]),
  );
  byId("roles").replaceChildren(...roles);
  const rows = alive
    .slice(0, ROWS_AT_ONCE)
    .map((entry) => aliveRow(layerName(entry.layer), entry, alive[0].bytes));
  const rest = alive.slice(ROWS_AT_ONCE);
  if (rest.length) rows.push(aliveRow(`${rest.length} more`, { ...sumOf(rest), roles: [] }, 1));
  byId("alive").tBodies[0].replaceChildren(...rows);

  for (const cursor of document.querySelectorAll(".cursor")) {
    const { left, right } = cursor.ownerSVGElement.dataset;
    const x = +left + ((right - left) * (step + 0.5)) / data.steps.length;
    cursor.setAttribute("transform", `translate(${x})`);
  }
}

// Where steps share a pixel, the plot shows the highest, so that is the one pointed at.
function stepAt(svg, event) {
  const { left, right } = svg.dataset;
  const x = new DOMPoint(event.clientX, 0).matrixTransform(svg.getScreenCTM().inverse()).x;
  const count = data.steps.length;
  const under = (at) =>
    Math.min(count - 1, Math.max(0, Math.floor((count * (at - left)) / (right - left))));
  let best = under(x);
  for (let step = under(x - 0.5); step <= under(x + 0.5); step++) {
    if (data.memory[step] > data.memory[best]) best = step;
  }
  return best;
}

function startPointing() {
  let held = false;
  for (const svg of byId("memory").querySelectorAll("svg")) {
    const cursor = document.createElementNS(svg.namespaceURI, "path");
    cursor.setAttribute("class", "cursor");
    cursor.setAttribute("d", `M0 ${svg.dataset.top}V${svg.dataset.bottom}`);
    svg.append(cursor);
    svg.addEventListener("pointermove", (event) => held || showStep(stepAt(svg, event)));
    svg.addEventListener("click", (event) => {
      held = !held;
      showStep(stepAt(svg, event));
    });
  }
  slider.max = data.steps.length - 1;
  slider.addEventListener("input", () => showStep(slider.valueAsNumber));
  byId("to-peak").addEventListener("click", () => showStep(data.peakStep));
  showStep(data.peakStep);
}

// The layer table

const formatPercent = (percent) => `${percent.toFixed(2)}%`;
const COLUMNS = [
  ["layer", layerName],
  ["at the plain peak", formatBytes],
  ["at the planned peak", formatBytes],
  ["outputs", formatBytes],
  ["time", formatPercent],
  ["extra time", formatPercent],
  ["extra runs", String],
  ["ops", String],
];
const view = { column: 1, descending: true, rows: ROWS_AT_ONCE };

function showLayers() {
  const { column, descending } = view;
  const filter = byId("filter").value.toLowerCase();
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = (left, right) =>
    column === 0 ? collator.compare(layerName(left), layerName(right)) : left - right;
  const layers = data.layers
    .filter(([name]) => layerName(name).toLowerCase().includes(filter))
    .sort((left, right) => (descending ? -1 : 1) * compare(left[column], right[column]));
  const rowOf = (layer) =>
    element("tr", COLUMNS.map(([, format], at) => element("td", [format(layer[at])])));
  const table = byId("layers");
  table.tBodies[0].replaceChildren(...layers.slice(0, view.rows).map(rowOf));
  [...table.rows[0].cells].forEach((heading, at) => {
    if (at === column) heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    else heading.removeAttribute("aria-sort");
  });
  byId("more").hidden = layers.length <= view.rows;
  byId("more").textContent = `Show more (${view.rows} of ${layers.length})`;
}

function startLayers() {
  COLUMNS.forEach(([title], column) => {
    const heading = element("th", [element("button", [title])]);
    heading.addEventListener("click", () => {
      view.descending = column === view.column ? !view.descending : column > 0;
      view.column = column;
      showLayers();
    });
    byId("layers").rows[0].append(heading);
  });
  byId("filter").addEventListener("input", showLayers);
  byId("more").addEventListener("click", () => {
    view.rows *= 4;
    showLayers();
  });
  showLayers();
}

if (data.steps.length > 0) startPointing();
startLayers();

// Draws the map and the chart. Text only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);

// Each optimizer differs in dashes and marker as well as in colour.
const DASHES = ["none", "8 3", "2 2.5", "9 2.5 2 2.5", "4 3", "14 3", "9 2 2 2 2 2"];
const MARKERS = [
  "M-1 0a1 1 0 1 0 2 0a1 1 0 1 0-2 0",
  "M-.9-.9h1.8v1.8h-1.8z",
  "M0-1.3l1.2 2.1h-2.4z",
  "M0-1.3l1.3 1.3-1.3 1.3-1.3-1.3z",
  "M0 1.3l1.2-2.1h-2.4z",
  "M-.4-1.2h.8v.8h.8v.8h-.8v.8h-.8v-.8h-.8v-.8h.8z",
];
const STAR = "M0-1L.24-.32.95-.31.38.12.59.81 0 .4-.59.81-.38.12-.95-.31-.24-.32z";
const MARKER_PIXELS = 5.5;
const CHART_MARGIN = { left: 48, right: 14, top: 26, bottom: 36 };

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const placed = ([x, y], size) => `translate(${x} ${y}) scale(${size})`;
const rounded = (value, digits = 3) => String(Number(value.toPrecision(digits)));

// An optimizer's line through `points`, with its marker at the last.
function trace(index, points, markerSize) {
  const { color } = data.optimizers[index];
  const line = shape("polyline", {
    points: points.join(" "),
    stroke: color,
    "stroke-dasharray": DASHES[index % DASHES.length],
  });
  const group = shape("g", { "data-optimizer": index }, line);
  if (points.length) {
    const d = MARKERS[index % MARKERS.length];
    const transform = placed(points.at(-1), markerSize);
    group.append(shape("path", { class: "head", d, fill: color, transform }));
  }
  return group;
}

// The part of a run up to `time`, which may lie between two steps.
function upTo(points, time) {
  const step = Math.floor(time);
  const seen = points.slice(0, step + 1);
  if (time > step && step + 1 < points.length) {
    seen.push(points[step].map((from, axis) => from + (points[step + 1][axis] - from) * (time - step)));
  }
  return seen;
}

const onMap = ({ x, y }) => [x, data.mapUnits - y];
const mapPixel = () => data.mapUnits / (byId("map").clientWidth || data.mapUnits);

function drawGround(scene) {
  byId("map").setAttribute("viewBox", `0 0 ${data.mapUnits} ${data.mapUnits}`);
  byId("ground").setAttribute("transform", `translate(0 ${data.mapUnits}) scale(1 -1)`);
  const shade = (level) => `hsl(0 0% ${99 - (20 * level) / scene.contours.length}%)`;
  byId("ground").replaceChildren(
    ...scene.contours.map((d, level) => shape("path", { d, fill: shade(level) })),
  );
}

function drawLandmarks(scene, start) {
  const pixel = mapPixel();
  const marks = scene.minima.flatMap(({ place, isGlobal }) => {
    const [x, y] = onMap({ x: place[0] * data.mapUnits, y: place[1] * data.mapUnits });
    const label = isGlobal ? "global minimum" : "local minimum";
    return [
      shape("path", { d: STAR, transform: placed([x, y], (isGlobal ? 6 : 5) * pixel) }),
      shape("text", { x, y: y + 26 * pixel, "font-size": 12 * pixel }, label),
    ];
  });
  const ring = { id: "start", d: MARKERS[0], transform: placed(onMap(start), 7 * pixel) };
  byId("landmarks").replaceChildren(...marks, shape("path", ring));
}

// The function from a step and a height to a place on the chart.
function chartScale() {
  const { clientWidth, clientHeight } = byId("chart");
  const { left, right, top, bottom } = CHART_MARGIN;
  return (step, height) => [
    left + ((clientWidth - left - right) * step) / data.steps,
    top + (clientHeight - top - bottom) * (1 - height / data.heightUnits),
  ];
}

function drawAxes({ decades: [low, high], floor }) {
  const onChart = chartScale();
  const label = (x, y, anchor, ...text) => shape("text", { x, y, "text-anchor": anchor }, ...text);
  const offset = floor ? ` above the map's lowest, ${rounded(floor)}` : "";
  const [middle, base] = onChart(data.steps / 2, 0);
  const parts = [label(0, 12, "start", `loss${offset}`), label(middle, base + 33, "middle", "step")];
  for (let power = low; power <= high; power++) {
    const [x1, y] = onChart(0, (data.heightUnits * (power - low)) / (high - low));
    const exponent = shape("tspan", { dy: -5, "font-size": 10 }, String(power).replace("-", "−"));
    parts.push(
      shape("line", { x1, y1: y, x2: onChart(data.steps, 0)[0], y2: y }),
      label(x1 - 6, y + 4, "end", power === low ? "≤10" : power === high ? "≥10" : "10", exponent),
    );
  }
  for (const step of new Set([0, 1, 2, 3, 4].map((i) => Math.round((i * data.steps) / 4)))) {
    parts.push(label(onChart(step, 0)[0], base + 18, "middle", String(step)));
  }
  byId("axes").replaceChildren(...parts);
}

// `runs` holds each optimizer's points, or null for one that is switched off.
function drawRuns(runs, time) {
  const [onChart, pixel] = [chartScale(), mapPixel()];
  const traces = (place, size) =>
    runs
      .flatMap((run, index) => (run ? [trace(index, upTo(run.map(place), time), size)] : []))
      .reverse();
  byId("paths").replaceChildren(...traces(onMap, MARKER_PIXELS * pixel));
  byId("curves").replaceChildren(...traces(({ height }, step) => onChart(step, height), MARKER_PIXELS));
}

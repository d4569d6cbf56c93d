// Draws the map and the chart.

const CHART_MARGIN = { left: 48, right: 36, top: 26, bottom: 38 };

const onMap = ({ x, y }) => [x, data.mapUnits - y];
const fromPlace = ([x, y]) => ({ x: x * data.mapUnits, y: y * data.mapUnits });
const mapPixel = () => data.mapUnits / (byId("map").clientWidth || data.mapUnits);

function drawGround({ contours }) {
  byId("map").setAttribute("viewBox", `0 0 ${data.mapUnits} ${data.mapUnits}`);
  byId("ground").setAttribute("transform", `translate(0 ${data.mapUnits}) scale(1 -1)`);
  byId("ground").replaceChildren(
    ...contours.map((d, level) => shape("path", { d, style: `--depth: ${level / contours.length}` })),
  );
}

function drawLandmarks({ landmarks }, start) {
  const pixel = mapPixel();
  const marks = landmarks.map(({ label, place }) =>
    mark("landmark", label === "saddle" ? BOW_TIE : STAR, onMap(fromPlace(place)), 12 * pixel),
  );
  const labels = landmarks.map(({ label, place }) => {
    const [x, y] = onMap(fromPlace(place));
    return shape("text", { x, y: y + 38 * pixel, "font-size": 12 * pixel }, label);
  });
  const ring = mark("start", MARKERS[0], onMap(fromPlace(start)), 7 * pixel);
  byId("landmarks").replaceChildren(...marks);
  byId("labels").replaceChildren(...labels, ring);
}

// The function from a step and a height to a place on the chart.
function chartScale({ decades: [low, high] }) {
  const { clientWidth, clientHeight } = byId("chart");
  const { left, right, top, bottom } = CHART_MARGIN;
  const highest = (high - low) * data.heightsPerDecade;
  return (step, height) => [
    left + ((clientWidth - left - right) * step) / data.steps,
    top + (clientHeight - top - bottom) * (1 - clamped(height / highest, 0, 1)),
  ];
}

function chartTitle({ baseline, hasMinimum, decades: [low] }) {
  const value = Math.abs(baseline) < 10 ** low ? 0 : rounded(baseline, 6);
  if (hasMinimum) return value ? `loss above the minimum, ${value}` : "loss";
  return `loss above the map's lowest, ${value}`;
}

function drawAxes(scene) {
  const [onChart, [low, high]] = [chartScale(scene), scene.decades];
  const label = (x, y, anchor, ...text) => shape("text", { x, y, "text-anchor": anchor }, ...text);
  const [middle, base] = onChart(data.steps / 2, 0);
  const parts = [label(0, 12, "start", chartTitle(scene)), label(middle, base + 35, "middle", "step")];
  for (let power = low; power <= high; power++) {
    const [x1, y] = onChart(0, (power - low) * data.heightsPerDecade);
    const exponent = shape("tspan", { dy: -5, "font-size": 10 }, String(power).replace("-", "−"));
    parts.push(
      shape("line", { x1, y1: y, x2: onChart(data.steps, 0)[0], y2: y }),
      label(x1 - 6, y + 4, "end", power === low ? "≤10" : power === high ? "≥10" : "10", exponent),
    );
  }
  for (const step of new Set([0, 1, 2, 3, 4].map((i) => Math.round((i * data.steps) / 4)))) {
    parts.push(label(onChart(step, 0)[0], base + 20, "middle", String(step)));
  }
  byId("axes").replaceChildren(...parts);
}

// Where the line between two places, the first of them on the map, crosses the map's edge.
function crossing(from, to) {
  const shares = to.map((end, axis) => {
    const edge = clamped(end, 0, data.mapUnits);
    return edge === end ? 1 : (edge - from[axis]) / (end - from[axis]);
  });
  return between(from, to, Math.min(...shares));
}

// The two views of a run. `exitAt` places the arrow for the step at which it left the map.
function mapView() {
  const exitAt = (places, step) => crossing(places[step - 1], places[step]);
  const size = [data.mapUnits, data.mapUnits];
  return { placeOf: onMap, exitAt, moves: AROUND, pixel: mapPixel(), size };
}

function chartView(scene) {
  const [onChart, size] = [chartScale(scene), [byId("chart").clientWidth, byId("chart").clientHeight]];
  const placeOf = ({ height }, step) => onChart(step, height);
  return { placeOf, exitAt: (places, step) => places[step], moves: SIDEWAYS, pixel: 1, size };
}

// Runs often coincide. So each has small markers at steps of its own, and the large markers
// move aside for each other, on a thin line to their true place.
function drawnRuns(runs, time, view) {
  const [size, taken] = [MARKER_PIXELS * view.pixel, []];
  const spacing = Math.ceil(data.steps / 5 / data.optimizers.length);
  const pinned = (kind, d, point) => {
    const place = freePlace(point, taken, view);
    taken.push(place);
    return [shape("path", { class: "pin", d: `M${point}L${place}` }), mark(kind, d, place, size)];
  };
  const layers = runs.map((run) => {
    const { index, points } = run;
    const places = points.map(view.placeOf);
    const [seen, exit] = [upTo(places, time), exitStep(run, time)];
    const isDotted = (_, step) => (step - 1) % (spacing * data.optimizers.length) === spacing * index;
    const dots = seen.filter(isDotted).map((place) => mark("dot", markerOf(index), place, 0.65 * size));
    const marks = exit < 0 ? [] : pinned("exit", ARROW, view.exitAt(places, exit));
    if (!hasDiverged(run, time)) {
      const kind = isOnMap(points[Math.floor(time)]) ? "head" : "head away";
      marks.push(...pinned(kind, markerOf(index), seen.at(-1)));
    } else if (seen.length) marks.push(...pinned("diverged", CROSS, seen.at(-1)));
    return [[lineOf(index, seen)], dots, marks].map((shapes) => layerOf(index, ...shapes));
  });
  // All lines lie under all markers.
  return [0, 1, 2].flatMap((depth) => layers.map((parts) => parts[depth]));
}

function drawnNoiseFloor(scene, { index, noiseFloor }) {
  const height = (Math.log10(noiseFloor) - scene.decades[0]) * data.heightsPerDecade;
  const ends = [0, data.steps].map((step) => chartScale(scene)(step, height));
  return layerOf(index, shape("path", { class: "floor", d: `M${ends.join("L")}` }));
}

function drawRuns(scene, runs, time) {
  const floors = runs.filter((run) => run.noiseFloor).map((run) => drawnNoiseFloor(scene, run));
  byId("floors").replaceChildren(...floors);
  byId("paths").replaceChildren(...drawnRuns(runs, time, mapView()));
  byId("curves").replaceChildren(...drawnRuns(runs, time, chartView(scene)));
}

// Fades every optimizer but one, or none if `index` is null.
function singleOut(index) {
  for (const layer of document.querySelectorAll(":is(#map, #chart) [data-optimizer]")) {
    layer.classList.toggle("faded", index !== null && Number(layer.dataset.optimizer) !== index);
  }
}

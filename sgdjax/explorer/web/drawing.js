// Draws the map and the chart.

const CHART_MARGIN = { left: 56, right: 36, top: 26, bottom: 38 };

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

// The function from a step and a level to a place on the chart.
function chartScale({ ticks }) {
  const { clientWidth, clientHeight } = byId("chart");
  const { left, right, top, bottom } = CHART_MARGIN;
  const share = (level) => clamped((level - ticks[0]) / (ticks.at(-1) - ticks[0]), 0, 1);
  return (step, level) => [
    left + ((clientWidth - left - right) * step) / data.steps,
    top + (clientHeight - top - bottom) * (1 - share(level)),
  ];
}

function drawAxes(axis) {
  const [onChart, { title, ticks, labelOf }] = [chartScale(axis), axis];
  const label = (x, y, anchor, ...text) => shape("text", { x, y, "text-anchor": anchor }, ...text);
  const [middle, base] = onChart(data.steps / 2, ticks[0]);
  const parts = [label(0, 12, "start", title), label(middle, base + 35, "middle", "step")];
  for (const level of ticks) {
    const [x1, y] = onChart(0, level);
    parts.push(
      shape("line", { x1, y1: y, x2: onChart(data.steps, level)[0], y2: y }),
      label(x1 - 6, y + 4, "end", ...labelOf(level)),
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

// The direction of a run's move to `step`, in degrees clockwise from the map's right.
function bearing(points, step) {
  const [from, to] = [points[step - 1], points[step]];
  return (Math.atan2(from.y - to.y, to.x - from.x) * 180) / Math.PI;
}

// The two views of a run. `exitAt` places the arrow for the step at which it left the map.
function mapView() {
  const exitAt = (places, step) => crossing(places[step - 1], places[step]);
  const size = [data.mapUnits, data.mapUnits];
  return { placeOf: onMap, exitAt, moves: AROUND, pixel: mapPixel(), corner: [0, 0], size };
}

function chartView(axis) {
  const [onChart, size] = [chartScale(axis), [byId("chart").clientWidth, byId("chart").clientHeight]];
  const placeOf = ({ gap }, step) => onChart(step, axis.levelOf(gap));
  const corner = [CHART_MARGIN.left - 1.2 * MARKER_PIXELS, 0]; // Markers keep off the axis's labels.
  return { placeOf, exitAt: (places, step) => places[step], moves: SIDEWAYS, pixel: 1, corner, size };
}

// Runs often coincide. So each has small markers at steps of its own, and the large markers
// move aside for each other, on a thin line to their true place.
function drawnRuns(runs, time, view) {
  const [size, taken] = [MARKER_PIXELS * view.pixel, []];
  const spacing = Math.ceil(data.steps / 5 / data.optimizers.length);
  const pinned = (kind, d, point, degrees) => {
    const place = freePlace(point, taken, view);
    taken.push(place);
    return [shape("path", { class: "pin", d: `M${point}L${place}` }), mark(kind, d, place, size, degrees)];
  };
  const layers = runs.map((run) => {
    const { index, points } = run;
    const places = points.map(view.placeOf);
    const [seen, exit] = [upTo(places, time), exitStep(run, time)];
    const isDotted = (_, step) => (step - 1) % (spacing * data.optimizers.length) === spacing * index;
    const dots = seen.filter(isDotted).map((place) => mark("dot", markerOf(index), place, 0.65 * size));
    const marks = exit < 0 ? [] : pinned("exit", ARROW, view.exitAt(places, exit), bearing(points, exit));
    if (!hasDiverged(run, time)) {
      const kind = isOnMap(points[Math.floor(time)]) ? "head" : "head away";
      marks.push(...pinned(kind, markerOf(index), seen.at(-1)));
    } else if (seen.length) marks.push(...pinned("diverged", CROSS, seen.at(-1)));
    return [[lineOf(index, seen)], dots, marks].map((shapes) => layerOf(index, ...shapes));
  });
  // All lines lie under all markers.
  return [0, 1, 2].flatMap((depth) => layers.map((parts) => parts[depth]));
}

function drawnNoiseFloor(axis, { index, noiseFloor }) {
  const ends = [0, data.steps].map((step) => chartScale(axis)(step, axis.levelOf(noiseFloor)));
  return layerOf(index, shape("path", { class: "floor", d: `M${ends.join("L")}` }));
}

function drawRuns(axis, runs, time) {
  const floors = runs.filter((run) => run.noiseFloor).map((run) => drawnNoiseFloor(axis, run));
  byId("floors").replaceChildren(...floors);
  byId("paths").replaceChildren(...drawnRuns(runs, time, mapView()));
  byId("curves").replaceChildren(...drawnRuns(runs, time, chartView(axis)));
}

// Fades every optimizer but one, or none if `index` is null.
function singleOut(index) {
  for (const layer of document.querySelectorAll(":is(#map, #chart) [data-optimizer]")) {
    layer.classList.toggle("faded", index !== null && Number(layer.dataset.optimizer) !== index);
  }
}

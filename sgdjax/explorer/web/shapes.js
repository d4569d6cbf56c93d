// Lines, markers and their geometry. Text only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);

// Each optimizer differs in dashes and marker as well as in colour.
const DASHES = ["none", "8 3", "2 2.5", "9 2.5 2 2.5", "4 4", "12 6", "9 2 2 2 2 2"];
const MARKERS = [
  "M-1 0a1 1 0 1 0 2 0a1 1 0 1 0-2 0",
  "M-.9-.9h1.8v1.8h-1.8z",
  "M0-1.3l1.2 2.1h-2.4z",
  "M0-1.3l1.3 1.3-1.3 1.3-1.3-1.3z",
  "M0 1.3l1.2-2.1h-2.4z",
  "M-.4-1.2h.8v.8h.8v.8h-.8v.8h-.8v-.8h-.8v-.8h.8z",
];
const STAR = "M0-1L.24-.32.95-.31.38.12.59.81 0 .4-.59.81-.38.12-.95-.31-.24-.32z";
const BOW_TIE = "M-1-.7L1 .7V-.7L-1 .7z";
const CROSS = "M-.8-1.3l.8.8.8-.8.5.5-.8.8.8.8-.5.5-.8-.8-.8.8-.5-.5.8-.8-.8-.8z";
const ARROW = "M1.7 0L.2 1.4V.45h-1.7v-.9H.2v-.95z"; // It points to the right.
const MARKER_PIXELS = 5.5;

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const rounded = (value, digits = 3) => String(Number(value.toPrecision(digits)));
const clamped = (value, low, high) => Math.min(Math.max(value, low), high);
const between = (from, to, share) => from.map((value, axis) => value + (to[axis] - value) * share);
const distance = ([x, y], [u, v]) => Math.hypot(x - u, y - v);

const markerOf = (index) => MARKERS[index % MARKERS.length];
const mark = (kind, d, [x, y], size, degrees = 0) =>
  shape("path", { class: kind, d, transform: `translate(${x} ${y}) scale(${size}) rotate(${degrees})` });

function lineOf(index, points) {
  const dashes = DASHES[index % DASHES.length];
  return shape("polyline", { points: points.join(" "), "stroke-dasharray": dashes });
}

// Shapes in an optimizer's colour.
function layerOf(index, ...shapes) {
  const style = `--color: ${data.optimizers[index].color}`;
  return shape("g", { "data-optimizer": index, style }, ...shapes);
}

// The part of a run up to `time`, which may lie between two steps.
function upTo(points, time) {
  const step = Math.floor(time);
  const seen = points.slice(0, step + 1);
  if (time > step && step + 1 < points.length) {
    seen.push(between(points[step], points[step + 1], time - step));
  }
  return seen;
}

// Where a marker may move to, in markers' widths. On the chart, a move up would misstate the loss.
const AROUND = Array.from({ length: 25 }, (_, index) => {
  const [radius, angle] = [1.4 * Math.ceil(index / 8), (-index * Math.PI) / 4];
  return [radius * Math.cos(angle), radius * Math.sin(angle)];
});
const SIDEWAYS = Array.from({ length: 25 }, (_, index) => [
  1.05 * Math.ceil(index / 2) * (index % 2 ? 1 : -1),
  0,
]);

// The nearest place to `point` that is in view and clear of the markers already `taken`.
function freePlace(point, taken, { moves, pixel, corner, size }) {
  const room = 2.4 * MARKER_PIXELS * pixel;
  const inView = (place) => place.map((value, axis) => clamped(value, corner[axis] + room / 2, size[axis] - room / 2));
  const [x, y] = inView(point);
  const places = moves.map(([right, down]) => inView([x + room * right, y + room * down]));
  return places.find((one) => taken.every((other) => distance(one, other) >= room)) ?? [x, y];
}

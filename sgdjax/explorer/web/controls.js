// Connects the reader's choices to what is drawn.

const RACE_MILLISECONDS = 6000;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const stillness = matchMedia("(prefers-reduced-motion: reduce)");

const state = { cell: [0, 0], runs: [], time: 0, frame: 0, request: 0 };
const scene = () => data.scenes[byId("landscape").selectedIndex];

const rows = data.optimizers.map(({ name }, index) => {
  const row = byId("optimizer-row").content.firstElementChild.cloneNode(true);
  row.querySelector("bdi").textContent = name;
  row.querySelector(".key").append(trace(index, [[0, 8], [33, 8]], MARKER_PIXELS));
  return row;
});

function startPoint() {
  const [x, y] = state.cell.map((index) => ((index + 0.5) / data.grid) * data.mapUnits);
  return { x, y };
}

// A point in the function's own coordinates, with no more digits than the map resolves.
function described({ x, y }) {
  const coordinates = scene().window.map(([low, high], axis) => {
    const value = low + ((high - low) * [x, y][axis]) / data.mapUnits;
    const unit = 10 ** Math.ceil(Math.log10((high - low) / data.mapUnits));
    return rounded(Math.round(value / unit) * unit, 10);
  });
  return `(${coordinates.join(", ")})`;
}

function outcome(run) {
  if (run.length > data.steps) return described(run.at(-1));
  return run.length ? `diverged at step ${run.length}` : "not defined here";
}

function show(time) {
  state.time = time;
  byId("step").value = byId("step-shown").textContent = Math.floor(time);
  drawRuns(state.runs.map((run, i) => (rows[i].querySelector("input").checked ? run : null)), time);
}

function stopAt(time) {
  cancelAnimationFrame(state.frame);
  show(time);
}

function replay() {
  stopAt(stillness.matches ? data.steps : 0);
  const began = performance.now();
  const advance = () => {
    // The first steps are the longest, so they get the most time.
    const share = Math.min((performance.now() - began) / RACE_MILLISECONDS, 1);
    show(data.steps * share * (0.15 + 0.85 * share));
    if (share < 1) state.frame = requestAnimationFrame(advance);
  };
  if (!stillness.matches) advance();
}

async function race() {
  const request = ++state.request;
  const main = document.querySelector("main");
  main.ariaBusy = "true";
  const races = scene().races.map((options) => options[byId("choice").selectedIndex] ?? options[0]);
  const start = state.cell[1] * data.grid + state.cell[0];
  const runs = await Promise.all(races.map((one) => unpackRun(one, start)));
  if (request !== state.request) return;

  state.runs = runs;
  rows.forEach((row, index) => {
    const rate = races[index].learningRate;
    row.querySelector(".rate").textContent = rate === null ? "its own" : rounded(rate, 4);
    row.querySelector(".end").textContent = outcome(runs[index]);
  });
  const [across, up] = scene().window.map((ends) => ends.map((end) => rounded(end, 6)).join(" to "));
  byId("caption").textContent = `Start ${described(startPoint())}. x from ${across}, y from ${up}.`;
  drawLandmarks(scene(), startPoint());
  replay();
  main.ariaBusy = "false";
}

function startInCell(cell) {
  state.cell = cell.map((index) => Math.min(Math.max(Math.floor(index), 0), data.grid - 1));
  race();
}

function enterScene() {
  drawGround(scene());
  drawAxes(scene());
  startInCell(scene().start.map((share) => share * data.grid));
}

function offer(select, labels) {
  select.append(...labels.map((label) => new Option(label)));
  select.parentElement.hidden = labels.length === 0;
}

offer(byId("landscape"), data.scenes.map(({ name }) => name));
offer(byId("choice"), data.choices);
byId("optimizers").append(...rows);
byId("step").max = data.steps;

byId("landscape").addEventListener("change", enterScene);
byId("choice").addEventListener("change", race);
byId("replay").addEventListener("click", replay);
byId("optimizers").addEventListener("change", () => show(state.time));
byId("step").addEventListener("input", (event) => stopAt(event.target.valueAsNumber));
byId("map").addEventListener("click", ({ clientX, clientY }) => {
  const { left, bottom, width, height } = byId("map").getBoundingClientRect();
  startInCell([(clientX - left) / width, (bottom - clientY) / height].map((s) => s * data.grid));
});
byId("map").addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const move = ARROWS[event.key];
  if (move) startInCell(state.cell.map((index, axis) => index + move[axis] * (event.shiftKey ? 4 : 1)));
  else if (event.key === "Enter" || event.key === " ") replay();
  else return;
  event.preventDefault();
});
new ResizeObserver(() => {
  drawAxes(scene());
  drawLandmarks(scene(), startPoint());
  show(state.time);
}).observe(byId("map"));

enterScene();

// Connects the reader's choices to what is drawn.

const RACE_MILLISECONDS = 6000;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const stillness = matchMedia("(prefers-reduced-motion: reduce)");
const menus = ["landscape", "choice", "batch"].map(byId);

// `scene` and `start` are those of the runs on show, which lag behind the menus while unpacking.
// `pointed` is the row under the mouse, or the one last touched.
const state = { scene: null, start: null, runs: [], axis: null, pointed: null, cell: [0, 0], time: 0, frame: 0, request: 0 };
const chosenScene = () => data.scenes[byId("landscape").selectedIndex];
const tickedRuns = () => state.runs.filter(({ index }) => switchOf(index).checked);

function show(time = state.time) {
  state.time = time;
  byId("step").value = byId("step-shown").textContent = Math.floor(time);
  drawRuns(state.axis, tickedRuns(), time);
  fillTable(state.scene, state.runs, Math.floor(time));
  highlight();
}

function highlight() {
  const focused = rows.find((row) => row.matches(":has(:focus-visible)"));
  const row = [state.pointed, focused].find((one) => one?.matches(":has(:checked)"));
  singleOut(row ? rows.indexOf(row) : null);
}

function pointAt(row) {
  state.pointed = row;
  highlight();
}

function redraw() {
  state.axis = lossAxis(state.scene, tickedRuns());
  drawAxes(state.axis);
  drawLandmarks(state.scene, state.start);
  show();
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
  const [request, scene, main] = [++state.request, chosenScene(), document.querySelector("main")];
  main.ariaBusy = "true";
  const chosen = (options, menu) => options[byId(menu).selectedIndex] ?? options[0];
  const races = scene.offered.map((by) => scene.races[chosen(chosen(by, "choice"), "batch")]);
  const [column, row] = state.cell;
  const runs = await Promise.all(races.map((one) => unpackRun(scene, one, row * data.grid + column)));
  if (request !== state.request) return;

  if (scene !== state.scene) drawGround(scene);
  state.scene = scene;
  state.start = scene.firstStart.map((first, axis) => first + state.cell[axis] / data.grid);
  state.runs = runs.map((run, index) => ({ ...run, index }));
  describeRace();
  redraw();
  replay();
  remember();
  main.ariaBusy = "false";
}

function describeRace() {
  const { scene, start } = state;
  const [across, up] = scene.window.map((ends) => ends.map((end) => rounded(end, 6)).join(" to "));
  const exactStart = described(scene, fromPlace(start), 0.1);
  byId("caption").textContent = `Start ${exactStart}. x from ${across}, y from ${up}.`;
  byId("formula").textContent = scene.formula && `f = ${scene.formula}`;
  byId("watch").textContent = scene.watch;
  const isOpening = distance(start, scene.start) < 1e-9 && byId("choice").selectedIndex <= 0;
  byId("watch").classList.toggle("elsewhere", !isOpening);
  byId("choice-meaning").textContent = scene.choices[byId("choice").selectedIndex]?.[1] ?? "";
  byId("lesson-footnote").textContent = scene.footnote;
  byId("floor-key").hidden = !scene.batchSizes.length;
}

function startInCell(cell) {
  state.cell = cell.map((index) => clamped(Math.round(index), 0, data.grid - 1));
  race();
}

function startNear(place) {
  startInCell(place.map((share, axis) => (share - chosenScene().firstStart[axis]) * data.grid));
}

function offer(select, labels) {
  select.replaceChildren(...labels.map((label) => new Option(label)));
  select.parentElement.hidden = labels.length === 0;
}

function openScene() {
  const { choices, batchSizes, switchedOff, start } = chosenScene();
  offer(byId("choice"), choices.map(([label]) => label));
  offer(byId("batch"), batchSizes);
  data.optimizers.forEach(({ name }, i) => (switchOf(i).checked = !switchedOff.includes(name)));
  startNear(start);
}

// Browsers refill menus after Back without telling the script. So that is turned off in the
// markup, and the choices travel in the history entry, with the data's length to name the page.
const pageId = byId("data").textContent.length;

function remember() {
  const switches = rows.map((_, index) => switchOf(index).checked);
  const picks = menus.map((menu) => menu.selectedIndex);
  history.replaceState({ pageId, picks, switches, cell: state.cell }, "");
}

function restore({ picks, switches, cell }) {
  byId("landscape").selectedIndex = picks[0];
  openScene();
  menus.forEach((menu, index) => (menu.selectedIndex = picks[index]));
  switches.forEach((isOn, index) => (switchOf(index).checked = isOn));
  startInCell(cell);
}

offer(byId("landscape"), data.scenes.map(({ name }) => name));
byId("optimizers").append(...rows);
byId("step").max = data.steps;
byId("footnote").textContent = data.footnote;
for (const [id, d] of [["exit-key", ARROW], ["diverged-key", CROSS]]) {
  byId(id).append(mark("", d, [8, 8], MARKER_PIXELS));
}

byId("landscape").addEventListener("change", openScene);
byId("reset").addEventListener("click", openScene);
byId("choice").addEventListener("change", race);
byId("batch").addEventListener("change", race);
byId("replay").addEventListener("click", replay);
byId("step").addEventListener("input", (event) => stopAt(event.target.valueAsNumber));
byId("optimizers").addEventListener("change", () => {
  redraw();
  remember();
});
// Not :hover, which stays on a tapped row while a finger drags the slider.
document.addEventListener("pointerover", ({ target }) => pointAt(target.closest("tbody tr")));
document.addEventListener("pointercancel", () => pointAt(null));
byId("optimizers").addEventListener("pointerleave", ({ pointerType }) => pointerType === "touch" || pointAt(null));
for (const type of ["focusin", "focusout"]) byId("optimizers").addEventListener(type, highlight);
byId("map").addEventListener("click", ({ clientX, clientY }) => {
  const { left, bottom, width, height } = byId("map").getBoundingClientRect();
  startNear([(clientX - left) / width, (bottom - clientY) / height]);
});
byId("map").addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const move = ARROWS[event.key];
  if (move) startInCell(state.cell.map((index, axis) => index + move[axis] * (event.shiftKey ? 4 : 1)));
  else if (event.key === "Enter" || event.key === " ") replay();
  else return;
  event.preventDefault();
});
const resizes = new ResizeObserver(() => state.scene && redraw());
for (const id of ["map", "chart"]) resizes.observe(byId(id));

if (history.state?.pageId === pageId) restore(history.state);
else openScene();

// Writes each run's numbers at the step shown.

const rows = data.optimizers.map(({ name }, index) => {
  const row = byId("optimizer-row").content.firstElementChild.cloneNode(true);
  const head = mark("head", markerOf(index), [27, 8], MARKER_PIXELS);
  row.querySelector(".key").append(layerOf(index, lineOf(index, [[0, 8], [27, 8]]), head));
  row.querySelector("bdi").textContent = name;
  return row;
});
const switchOf = (index) => rows[index].querySelector("input");

// A point in the function's own coordinates, with no digit finer than `resolution` map units.
function described({ window }, { x, y }, resolution = 1) {
  const coordinates = window.map(([low, high], axis) => {
    const scale = (high - low) / data.mapUnits;
    const unit = 10 ** Math.ceil(Math.log10(scale * resolution));
    return rounded(Math.round((low + scale * [x, y][axis]) / unit) * unit, 10);
  });
  return `(${coordinates.join(", ")})`;
}

function whereIs(scene, { points }, step) {
  if (!points.length) return "not defined here";
  if (step >= points.length) return `diverged at step ${points.length}`;
  return isOnMap(points[step]) ? described(scene, points[step]) : "off the map";
}

function fillTable(scene, runs, step) {
  const scale = scaleFor(scene, runs);
  for (const run of runs) {
    const { index, learningRate, noiseFloor, points } = run;
    const showsFloor = noiseFloor && !hasDiverged(run, step);
    const cells = {
      rate: learningRate === null ? "built in*" : rounded(learningRate, 4),
      loss: hasDiverged(run, step) ? "–" : scale.textOf(points[step].gap),
      where: showsFloor ? lossText(noiseFloor) : whereIs(scene, run, step),
    };
    for (const [name, text] of Object.entries(cells)) {
      rows[index].querySelector(`.${name}`).textContent = text;
    }
  }
  byId("loss-heading").textContent = scale.heading;
  byId("where-heading").textContent = scene.batchSizes.length ? "Noise floor" : "Position";
}

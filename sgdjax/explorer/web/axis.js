// Fits the axis of losses to the runs on show. A loss's place along it is its *level*.

const MOST_INTERVALS = 9;

const lossText = (loss) =>
  Math.abs(loss) >= 0.01 && Math.abs(loss) < 1000 ? rounded(loss, 2) : loss.toExponential(1).replace("+", "");

// Levels are powers of ten, counted from the least gap that can be told from none.
function logScale({ baseline, resolution }) {
  const minimum = Math.abs(baseline) < 10 ** resolution ? 0 : rounded(baseline, 6);
  const exponent = (level) => String(resolution + level).replace("-", "−");
  return {
    title: minimum ? `loss above the minimum, ${minimum}` : "loss",
    heading: minimum ? "Excess loss" : "Loss",
    finestInterval: 1,
    leastLevel: 0,
    levelOf: (gap) => (gap > 0 ? Math.log10(gap) - resolution : 0),
    textOf: (gap) => (gap > 0 ? lossText(gap) : `≤1e${resolution}`),
    labelOf: (level) => ["10", shape("tspan", { dy: -5, "font-size": 10 }, exponent(level))],
  };
}

// Levels are the losses themselves.
function linearScale({ baseline, resolution }) {
  const short = (loss, interval) => (loss && interval >= 1e4 ? Number(rounded(loss)).toExponential() : rounded(loss, 6));
  return {
    title: "loss",
    heading: "Loss",
    finestInterval: 10 ** resolution,
    levelOf: (gap) => baseline + gap,
    textOf: (gap) => (baseline + gap ? lossText(baseline + gap) : "0"),
    labelOf: (level, interval) => [short(level, interval).replace("+", "").replace("-", "−")],
  };
}

// A log scale cannot show a run that falls under the baseline by more than rounding explains.
function scaleFor(scene, runs) {
  const isBelow = ({ gap }) => gap < -100 * 10 ** scene.resolution;
  return (runs.some(({ points }) => points.some(isBelow)) ? linearScale : logScale)(scene);
}

// The scale, with its `ticks` from the bottom up.
function lossAxis(scene, runs) {
  const scale = scaleFor(scene, runs);
  const curves = runs.map(({ points }) => points.map(({ gap }) => scale.levelOf(gap))).filter((one) => one.length);
  // Noise floors are compared across batch sizes, so their axis always goes to the bottom.
  if (scene.batchSizes.length || !curves.length) curves.push([0]);
  const extremes = (levels) => [Math.min, Math.max].map((pick) => levels.reduce((one, other) => pick(one, other)));
  const [lowest, highest] = extremes(curves.flat());
  // Every start fits, and so do the dips and the end of a run that does not diverge. Spikes and
  // runs that blow up get at most a third of the height.
  const essentials = (levels) => (levels.length > data.steps ? [levels[0], levels.at(-1), extremes(levels)[0]] : [levels[0]]);
  const [bottom, peak] = extremes(curves.flatMap(essentials));
  const top = Math.min(highest, peak + (peak - bottom) / 2);

  const wanted = Math.max((top - bottom) / MOST_INTERVALS, scale.finestInterval);
  const power = 10 ** Math.floor(Math.log10(wanted));
  const interval = power * [1, 2, 5, 10].find((digit) => digit * power >= wanted);
  const first = Math.floor(bottom / interval);
  const length = Math.max(Math.ceil(top / interval) - first, 1) + 1;
  const ticks = Array.from({ length }, (_, index) => (first + index) * interval);
  const signOf = (tick) => {
    if (tick === ticks.at(-1) && highest > tick) return "≥";
    return tick === ticks[0] && (lowest < tick || tick === scale.leastLevel) ? "≤" : "";
  };
  return { ...scale, ticks, labelOf: (tick) => [signOf(tick), ...scale.labelOf(tick, interval)] };
}

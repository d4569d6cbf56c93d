// Unpacks the races that Python ran. The format is described in scenes.py.

const data = JSON.parse(document.getElementById("data").textContent);

async function inflate(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function unpackChannel({ text, lags }) {
  const bytes = await inflate(text);
  const values = new Int16Array(bytes.length / 2).map((_, index) => {
    const folded = bytes[index] | (bytes[bytes.length / 2 + index] << 8);
    return (folded >> 1) ^ -(folded & 1);
  });
  for (const lag of lags) {
    for (let index = lag; index < values.length; index++) values[index] += values[index - lag];
  }
  return values;
}

// One run's points, up to the step at which it diverged. `x` and `y` are in the map's units, and
// `gap` is the loss less the scene's baseline.
async function unpackRun({ resolution }, race, start) {
  race.unpacked ??= Promise.all(race.channels.map(unpackChannel));
  const length = data.steps + 1;
  const ofRun = (values) => [...values.subarray(start * length, (start + 1) * length)];
  const [x, y, heights] = (await race.unpacked).map(ofRun);
  const gapAt = (height) => Math.sign(height) * 10 ** (resolution + Math.abs(height) / data.heightsPerDecade);
  const points = heights
    .filter((height) => height !== data.diverged)
    .map((height, step) => ({ x: x[step], y: y[step], gap: gapAt(height) }));
  return { ...race, points };
}

const isOnMap = ({ x, y }) => Math.min(x, y) >= 0 && Math.max(x, y) <= data.mapUnits;
const hasDiverged = ({ points }, time) => time >= points.length;

// The step at which a run last left the map, up to `time`, or -1.
function exitStep({ points }, time) {
  const isExit = (point, step) => step > 0 && !isOnMap(point) && isOnMap(points[step - 1]);
  return points.slice(0, time + 1).findLastIndex(isExit);
}

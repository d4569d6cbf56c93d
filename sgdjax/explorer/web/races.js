// Unpacks the races that Python ran. The format is described in scenes.py.

const data = JSON.parse(document.getElementById("data").textContent);

async function inflate(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// One run's points, as {x, y, height} in the page's units, up to the step at which it was lost.
async function unpackRun(race, start) {
  race.bytes ??= inflate(race.packed);
  const bytes = await race.bytes;
  const length = data.steps + 1;
  const [x, y, heights] = [0, 1, 2].map((channel) => {
    const offset = (channel * data.grid ** 2 + start) * length;
    let sum = 0;
    return Array.from({ length }, (_, step) => {
      const folded = bytes[offset + step] | (bytes[bytes.length / 2 + offset + step] << 8);
      return (sum += (folded >> 1) ^ -(folded & 1));
    });
  });
  return heights
    .map((height, step) => ({ x: x[step], y: y[step], height }))
    .filter(({ height }) => height <= data.heightUnits);
}

// Prints the milliseconds of some runs of one engine: wasm.mjs ENGINE MODULE MODEL PACKAGES
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const WARM_UP = 1500;
const RUNS = 10;

const [engine, modulePath, modelPath, packages] = process.argv.slice(2);
const { inputs, outputs, load } = await import(pathToFileURL(modulePath));
const [{ name, shape }] = inputs;
const data = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => Math.sin(i));

async function fissile() {
  const model = await load();
  return () => model.run({ [name]: data })[outputs[0].name];
}

async function peer() {
  const ort = createRequire(`${packages}/`)("onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(readFileSync(modelPath));
  const feeds = { [name]: new ort.Tensor(data, shape) };
  return async () => (await session.run(feeds))[outputs[0].name].data;
}

const run = await (engine === "fissile" ? fissile() : peer());
// V8 optimises wasm only once it is hot.
for (const began = performance.now(); performance.now() - began < WARM_UP; ) await run();
const times = [];
while (times.length < RUNS) {
  const began = performance.now();
  await run();
  times.push(performance.now() - began);
}
console.log(JSON.stringify({ times, output: [...(await run())] }));

// How a float model expects its colours: these are ImageNet's. Other models take the bytes.
const MEAN = [0.485, 0.456, 0.406];
const DEVIATION = [0.229, 0.224, 0.225];

const [picker, status, classes] = ["picture", "status", "classes"].map((id) =>
  document.getElementById(id),
);

function tensorOf(picture, { shape, array }) {
  const isPlanar = shape[1] < shape[3];
  const [height, width, channels] = isPlanar ? [shape[2], shape[3], shape[1]] : shape.slice(1);
  const canvas = Object.assign(document.querySelector("canvas"), { width, height });
  const context = canvas.getContext("2d");
  context.drawImage(picture, 0, 0, width, height);
  const { data } = context.getImageData(0, 0, width, height);

  const tensor = new globalThis[array](height * width * channels);
  for (let pixel = 0; pixel < height * width; pixel++) {
    for (let c = 0; c < channels; c++) {
      const byte = data[4 * pixel + c];
      const at = isPlanar ? c * height * width + pixel : pixel * channels + c;
      if (array === "Float32Array") tensor[at] = (byte / 255 - MEAN[c]) / DEVIATION[c];
      else tensor[at] = array === "Int8Array" ? byte - 128 : byte;
    }
  }
  return tensor;
}

function show(stored, { scale = 1, zeroPoint = 0 }) {
  const ranked = [...stored.keys()].sort((a, b) => stored[b] - stored[a]);
  classes.replaceChildren(
    ...ranked.slice(0, 5).map((i) => {
      const textContent = `class ${i}: ${(scale * (stored[i] - zeroPoint)).toFixed(4)}`;
      return Object.assign(document.createElement("li"), { textContent });
    }),
  );
}

async function start() {
  const { inputs, outputs, load } = await import("./build/model.mjs");
  const model = await load();

  async function classify() {
    const tensor = tensorOf(await createImageBitmap(picker.files[0]), inputs[0]);
    const began = performance.now();
    const results = model.run({ [inputs[0].name]: tensor });
    status.textContent = `${(performance.now() - began).toFixed(1)} ms`;
    show(results[outputs[0].name], outputs[0]);
  }

  picker.onchange = () => picker.files.length && classify().catch(complain);
  picker.disabled = false;
  status.textContent = "Choose a picture.";
}

function complain(error) {
  status.textContent = `Error: ${error.message}`;
  classes.replaceChildren();
}

start().catch(complain);

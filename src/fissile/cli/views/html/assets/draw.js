// Makes elements and formats numbers. Text only ever enters the page as text nodes.

const find = (selector) => document.querySelector(selector);

/** Of `properties`, those named --x are styles and those named onx are listeners. */
function fill(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

function html(tag, properties = {}, ...children) {
  return fill(document.createElement(tag), properties, children);
}

function svg(tag, properties = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);
}

/** Rounded up, as the command line rounds. */
function formatSize(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const value = bytes / 1024 ** power;
  const scale = value < 10 ? 100 : value < 100 ? 10 : 1;
  return `${Math.ceil(value * scale) / scale} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function formatCount(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${+(count / 1000 ** power).toPrecision(3)}${["", " k", " M", " G", " T"][power]}`;
}

function formatTime(seconds) {
  const [unit, size] = seconds >= 1 ? ["s", 1] : seconds >= 1e-3 ? ["ms", 1e-3] : ["µs", 1e-6];
  return `${+(seconds / size).toPrecision(3)} ${unit}`;
}

const formatShare = (share) => `${+(share * 100).toFixed(1)}%`;
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function formatNames(names) {
  return names.length < 3 ? names.join(", ") : `${names[0]} … ${names.at(-1)} (${names.length})`;
}

/** Round values from 0 to `top`: about `count` of them, a power of `base` times 1, 2 or 4. */
function ticks(top, count, base) {
  const unit = base ** Math.floor(Math.log(top / count) / Math.log(base));
  const step = [1, 2, 4, 10].map((n) => n * unit).find((n) => n >= top / count);
  return Array.from({ length: Math.floor(top / step + 1e-9) + 1 }, (_, i) => i * step);
}

/** Listeners that show `describe(event)` beside the pointer. */
function tip(describe) {
  const box = find("#tip");
  return {
    onpointermove(event) {
      box.textContent = describe(event);
      box.hidden = false;
      box.style.left = `${Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 20)}px`;
      box.style.top = `${event.clientY + 16}px`;
    },
    onpointerleave: () => (box.hidden = true),
  };
}

// The arena before and after, on one scale, with the targets and the times along the same steps.

const ARENA = { left: 62, right: 4, title: 24, plot: 122, gap: 10, strip: 9, times: 34 };

/** Returns a function that marks a row. */
function drawArena(plan, reveal) {
  const width = find("#arena").clientWidth;
  const { rows, steps } = plan;
  const pitch = (width - ARENA.left - ARENA.right) / Math.max(steps.length, 1);
  // A view runs nothing, so it has no width.
  const edges = [ARENA.left];
  for (const row of rows) edges.push(edges.at(-1) + (row.kind === "step" ? pitch : 0));
  const span = (first, last) => ({ x: edges[first], width: edges[last + 1] - edges[first] });
  const across = (y) => ({ x1: ARENA.left, x2: width - ARENA.right, y1: y, y2: y });
  const label = (y, text) => svg("text", { x: ARENA.left - 8, y, "text-anchor": "end" }, text);
  const top = Math.max(plan.before.size, plan.after.size, 64);
  const patches = new Map();
  const parts = [];
  let y = 0;

  for (const [name, arena] of [["Layer by layer", plan.before], ["As planned", plan.after]]) {
    const floor = y + ARENA.title + ARENA.plot;
    const level = (bytes) => floor - (bytes / top) * ARENA.plot;
    const title = `${name}: ${formatSize(arena.size)}`;
    parts.push(svg("text", { x: ARENA.left, y: y + 15, class: "strong" }, title));
    for (const bytes of ticks(top, 4, 2)) {
      parts.push(svg("line", { class: "grid", ...across(level(bytes)) }));
      parts.push(label(level(bytes) + 4, formatSize(bytes)));
    }
    for (const patch of arena.patches) {
      const box = svg("rect", {
        class: `patch ${patch.tensor === null ? "working" : "whole"}`,
        ...span(patch.first, patch.last),
        y: level(patch.offset + patch.size),
        height: (patch.size / top) * ARENA.plot,
      });
      patches.set(box, patch);
      parts.push(box);
    }
    parts.push(svg("line", { class: "limit", ...across(level(arena.size)) }));
    y = floor + ARENA.gap;
  }

  parts.push(label(y + 8, "groups"));
  for (const group of plan.groups) {
    const box = { ...span(group.first, group.last), y, height: ARENA.strip };
    parts.push(svg("rect", { class: "patch", "--colour": plan.colours.get(group.target), ...box }));
  }
  y += ARENA.strip + 4;
  if (plan.profiled) {
    y += ARENA.times;
    parts.push(label(y - 2, "time"));
    for (const row of steps) {
      const height = (row.seconds / plan.slowest) * (ARENA.times - 4);
      const box = { ...span(row.index, row.index), y: y - height, height };
      parts.push(svg("rect", { class: "patch", "--colour": row.colour, ...box }));
    }
  }
  parts.push(svg("text", { x: ARENA.left, y: y + 14 }, "first step"));
  parts.push(svg("text", { x: width - ARENA.right, y: y + 14, "text-anchor": "end" }, "last step"));

  function stepAt(event) {
    const x = event.clientX - event.currentTarget.getBoundingClientRect().left - ARENA.left;
    return steps[Math.min(Math.max(Math.floor(x / pitch), 0), steps.length - 1)];
  }
  function describe(event) {
    const row = stepAt(event);
    const patch = patches.get(event.target);
    const lines = [`${row.op}: ${formatNames(row.names)}`];
    lines.push(`${formatSize(row.group.live_bytes)} in use, as planned`);
    if (plan.profiled) lines.push(formatTime(row.seconds));
    if (patch) lines.push(`${patch.tensor ?? "rings and scratch"}: ${formatSize(patch.size)}`);
    return lines.join("\n");
  }
  const cursor = svg("rect", { class: "cursor", y: ARENA.title, height: y - ARENA.title });
  const listeners = steps.length ? { ...tip(describe), onclick: (e) => reveal(stepAt(e)) } : {};
  const frame = { width, height: y + 18, class: pitch < 3 ? "dense" : "", role: "img" };
  const named = { "aria-label": "The arena over time, layer by layer and as planned" };
  find("#arena").replaceChildren(svg("svg", { ...frame, ...named, ...listeners }, parts, cursor));
  return (row) => fill(cursor, { x: edges[row.index], width: Math.max(pitch, 2) }, []);
}

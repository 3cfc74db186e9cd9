// The plans that other budgets would give: a curve, and the options that ask for them.

const CURVE = { left: 44, right: 14, top: 10, plot: 130, below: 24 };

const optionFor = (choice) => (choice.memory === null ? "no budget" : `--memory ${choice.memory}`);

/** By arena. This plan takes the place of one with the same arena, unless that is the default. */
function allChoices(plan) {
  const { chosen } = plan;
  const others = plan.choices.filter((choice) =>
    choice.memory === null ? chosen.memory !== null : choice.arena_bytes !== chosen.arena_bytes,
  );
  return [chosen, ...others].sort((a, b) => a.arena_bytes - b.arena_bytes);
}

function drawCurve(plan) {
  const choices = allChoices(plan);
  const width = find("#curve").clientWidth;
  const right = Math.max(choices.at(-1).arena_bytes, 64) * 1.04;
  const top = Math.max(largest(choices.map((choice) => choice.added_work)) * 1.1, 0.04);
  const floor = CURVE.top + CURVE.plot;
  const x = (bytes) => CURVE.left + (bytes / right) * (width - CURVE.left - CURVE.right);
  const y = (share) => floor - (Math.max(share, 0) / top) * CURVE.plot;

  const levels = ticks(top, 5, 10).map((share) => [
    svg("line", { class: "grid", x1: x(0), x2: x(right), y1: y(share), y2: y(share) }),
    svg("text", { x: x(0) - 6, y: y(share) + 4, "text-anchor": "end" }, `+${formatShare(share)}`),
  ]);
  const sizes = ticks(right, 5, 2).map((bytes) => [
    svg("line", { class: "grid", x1: x(bytes), x2: x(bytes), y1: CURVE.top, y2: floor }),
    svg("text", { x: x(bytes), y: floor + 18, "text-anchor": "middle" }, formatSize(bytes)),
  ]);
  const points = choices.map((choice) => `${x(choice.arena_bytes)},${y(choice.added_work)}`);
  const dots = choices.map((choice) =>
    svg("circle", {
      class: choice === plan.chosen ? "point chosen" : "point",
      cx: x(choice.arena_bytes),
      cy: y(choice.added_work),
      r: choice === plan.chosen ? 5.5 : 3.5,
      ...tip(() => `${optionFor(choice)}\n${formatSize(choice.arena_bytes)}`),
    }),
  );
  const trend = svg("polyline", { class: "trend", points: points.join(" ") });
  const frame = { width, height: floor + CURVE.below, "aria-hidden": true };
  find("#curve").replaceChildren(svg("svg", frame, levels, sizes, trend, dots));
}

function listBudgets(plan) {
  const lines = allChoices(plan).map((choice) => {
    const cells = [optionFor(choice), formatSize(choice.arena_bytes)];
    cells.push(formatShare(choice.added_work), `${choice.streamed_steps}`);
    const properties = choice === plan.chosen ? { class: "chosen", title: "this plan" } : {};
    return html("tr", properties, cells.map((cell) => html("td", {}, cell)));
  });
  find("#budgets").append(html("tbody", {}, lines));
  find("#smallest").hidden = lines.length > 1;
}

// Reads the plan, draws each part, and keeps the selection.

const TARGET_COLOURS = 6;

/** The data, with what the parts look up often. */
function readPlan() {
  const plan = JSON.parse(find("#plan").textContent);
  const used = new Set(plan.groups.map((group) => group.target));
  // The CPU has the same colour on every page.
  const targets = [...new Set(["cpu", ...used])];
  const colour = (target) => `var(--target-${targets.indexOf(target) % TARGET_COLOURS})`;
  plan.colours = new Map([...used].map((target) => [target, colour(target)]));
  plan.rows.forEach((row, index) => {
    Object.assign(row, { index, readers: [], colour: "var(--soft)" });
    for (const source of row.reads) plan.rows[source].readers.push(index);
  });
  for (const group of plan.groups) {
    const rows = plan.rows.slice(group.first, group.last + 1);
    const steps = rows.filter((row) => row.kind === "step");
    Object.assign(group, { steps: steps.length, streams: steps.length > 1 });
    for (const row of rows) row.group = group;
    for (const row of steps) row.colour = colour(group.target);
  }
  plan.steps = plan.rows.filter((row) => row.kind === "step");
  plan.seconds = sum(plan.steps.map((row) => row.seconds));
  plan.slowest = largest(plan.steps.map((row) => row.seconds)) || 1;
  plan.profiled = plan.steps.some((row) => row.seconds !== null);
  return plan;
}

function compareArenas({ before, after }) {
  const saves = after.size > 0 && before.size >= 1.1 * after.size;
  if (saves) return `${(before.size / after.size).toFixed(1)}× less than layer by layer`;
  return `layer by layer: ${formatSize(before.size)}`;
}

function showTotals(plan) {
  const moved = formatSize(sum(plan.transposes.map((copy) => copy.bytes)));
  const pieces = sum(plan.cuts.map((cut) => cut.sizes.length));
  const totals = [
    ["arena", formatSize(plan.after.size), compareArenas(plan)],
    ["MACs", formatCount(plan.macs), `${formatShare(plan.chosen.added_work)} added`],
    plan.profiled && ["time", formatTime(plan.seconds), "the sum of the steps"],
    ["weights", formatSize(plan.weight_bytes), "as the kernels store them"],
    ["steps", `${plan.steps.length}`, `in ${plural(plan.groups.length, "group")}`],
    ["cuts", `${plan.cuts.length}`, pieces ? plural(pieces, "piece") : "none in space"],
    ["transposes", `${plan.transposes.length}`, `${moved} moved`],
  ];
  const tiles = totals.filter(Boolean).map(([name, figure, remark]) => {
    const value = html("dd", {}, html("b", {}, figure), html("small", {}, remark));
    return html("div", {}, html("dt", {}, name), value);
  });
  fill(find("#totals"), {}, tiles);
  document.title = `${plan.heading.title} - fissile`;
  find("#title").textContent = plan.heading.title;
  find("#facts").textContent = plan.heading.facts.join(" · ");
}

function searchable(row) {
  const target = row.kind === "step" ? row.group.target : "";
  const words = [row.op, row.kernel, target, row.tensor, row.type, row.layout, row.reason];
  if (row.transposes) words.push("transpose");
  return [...words, ...row.names, ...row.outputs].join("\n").toLowerCase();
}

function start() {
  const plan = readPlan();
  let [selected, matches, markInArena] = [null, [], null];

  function select(row) {
    selected?.element.removeAttribute("aria-selected");
    selected = row;
    row.element.setAttribute("aria-selected", true);
    find("#rows").setAttribute("aria-activedescendant", row.element.id);
    showDetails(plan, row, reveal);
    markInArena(row);
  }
  function reveal(row, block = "center") {
    if (!row) return;
    select(row);
    row.element.scrollIntoView({ block });
  }
  function highlight(test) {
    for (const row of matches) row.element.classList.remove("match");
    matches = test ? plan.rows.filter(test) : [];
    for (const row of matches) row.element.classList.add("match");
    find("#found").textContent = test ? `${matches.length} found` : "";
    reveal(matches[0]);
  }
  function drawCharts() {
    markInArena = drawArena(plan, reveal);
    drawCurve(plan);
    if (selected) markInArena(selected);
  }

  showTotals(plan);
  listBudgets(plan);
  listCuts(plan, highlight);
  drawGraph(plan, select);
  listTransposes(plan, reveal);
  if (plan.profiled) listSlowest(plan, reveal);
  drawCharts();
  const first = plan.steps[0] ?? plan.rows[0];
  if (first) select(first);

  addEventListener("resize", drawCharts);
  find("#search").addEventListener("input", ({ target }) => {
    const text = target.value.trim().toLowerCase();
    highlight(text && ((row) => searchable(row).includes(text)));
  });
  find("#search").addEventListener("keydown", ({ key }) => {
    if (key === "Enter") reveal(matches.find((row) => row.index > selected.index) ?? matches[0]);
  });
  find("#rows").addEventListener("keydown", (event) => {
    const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    reveal(plan.rows[selected.index + move], "nearest");
  });
}

start();

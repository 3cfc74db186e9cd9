// The graph as a list in the order of execution. Each tensor is a rail, down to its last reader,
// so the drawing grows only in length and the rails show how much is alive at once.

const GRAPH = { row: 24, margin: 22, lane: 18, widest: 130 };

/** For each row, the leftmost lane that is free once the row has read its inputs. */
function assignLanes(rows) {
  const busyUntil = [];
  return rows.map((row) => {
    const free = busyUntil.findIndex((last) => last <= row.index);
    const lane = free < 0 ? busyUntil.length : free;
    busyUntil[lane] = row.readers.at(-1) ?? row.index;
    return lane;
  });
}

function drawRails(rows) {
  const lanes = assignLanes(rows);
  // Far lanes are seldom used, so they lie ever closer, and any number fits.
  const offset = (lane) => (GRAPH.widest * lane) / (lane + GRAPH.widest / GRAPH.lane);
  const at = (index) => [GRAPH.margin + offset(lanes[index]), (index + 0.5) * GRAPH.row];
  const edges = rows.flatMap((row) =>
    row.reads.map((source) => {
      const [[x0, y0], [x1, y1]] = [at(source), at(row.index)];
      const bend = y1 - GRAPH.row / 2;
      const d = `M${x0} ${y0}V${y1 - GRAPH.row}C${x0} ${bend} ${x1} ${bend} ${x1} ${y1}`;
      return svg("path", { class: rows[source].ring === null ? "edge" : "edge ring", d });
    }),
  );
  const dots = rows.map((row) => {
    const [cx, cy] = at(row.index);
    const kind = `dot ${row.kind} ${row.transposes ? "transposes" : ""}`;
    const r = row.kind === "step" ? 5.5 : 3.5;
    return svg("circle", { class: kind, "--colour": row.colour, cx, cy, r });
  });
  const width = 2 * GRAPH.margin + offset(largest(lanes));
  return svg("svg", { width, height: rows.length * GRAPH.row, "aria-hidden": true }, edges, dots);
}

function meter(share, colour, text) {
  return html("span", { class: "meter", "--share": formatShare(share), "--colour": colour }, text);
}

function drawStorage(row) {
  if (row.kind !== "step") return html("span", { class: "soft" }, row.kind === "view" && "a view");
  if (row.ring === null) return html("span", {}, formatSize(row.bytes));
  return meter(row.ring / row.height, "var(--working)", `${row.ring}/${row.height} rows`);
}

function drawRow(plan, row, select) {
  const classes = ["row", row.kind];
  if (row.group?.streams) {
    classes.push("streams");
    if (row.group.first === row.index) classes.push("opens");
    if (row.group.last === row.index) classes.push("closes");
  }
  const outputs = row.outputs.length > 0 && `output ${row.outputs.join(", ")}`;
  const how = [!row.transposes && row.kernel, row.reason].filter(Boolean).join("; ");
  const why = html("span", { class: row.transposes ? "why" : "soft", title: how }, how);
  const timed = row.seconds !== null;
  return html(
    "div",
    {
      class: classes.join(" "),
      id: `row-${row.index}`,
      role: "option",
      "--colour": row.colour,
      onclick: () => select(row),
    },
    html("span", {}, html("b", {}, row.transposes ? "Transpose" : row.op), " ", why),
    html("span", { class: outputs ? "" : "soft" }, outputs || formatNames(row.names)),
    html("span", {}, row.type),
    html("span", { class: row.transposes ? "why" : "soft" }, row.layout),
    drawStorage(row),
    timed && meter(row.seconds / plan.slowest, row.colour, formatTime(row.seconds)),
  );
}

/** Gives each row its `element`. */
function drawGraph(plan, select) {
  const rails = drawRails(plan.rows);
  const sizes = {
    "--row": `${GRAPH.row}px`,
    "--rails": `${rails.getAttribute("width")}px`,
    "--time": plan.profiled ? "72px" : "0",
  };
  fill(find("#graph"), sizes, []);
  const titles = ["op, kernel and why", "nodes", "result", "layout", "held", plan.profiled && "time"];
  fill(find("#columns"), {}, titles.map((title) => html("span", {}, title)));
  for (const row of plan.rows) row.element = drawRow(plan, row, select);
  fill(find("#rows"), {}, [plan.rows.map((row) => row.element), rails]);
  const keys = [...plan.colours].map(([target, colour]) =>
    html("span", { class: "key", "--colour": colour }, target),
  );
  fill(find("#targets"), {}, keys);
}

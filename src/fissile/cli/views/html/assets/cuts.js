// Each cut: its pieces along the axis, one below the other, so that their halos show.

const CUT = { bars: 170, width: 330, line: 16 };

function drawCut(plan, cut) {
  const scale = CUT.bars / Math.max(sum(cut.sizes), 1);
  let start = 0;
  const pieces = cut.sizes.map((size, i) => {
    const [before, after, device] = [cut.overlap_before[i], cut.overlap_after[i], cut.devices[i]];
    const y = i * CUT.line;
    const bar = (from, length) => ({ x: from * scale, width: length * scale, y, height: 12 });
    const colour = plan.colours.has(device) ? { "--colour": plan.colours.get(device) } : {};
    const words = [size, before + after ? `halo ${before} + ${after}` : "", device];
    const piece = [
      svg("rect", { class: "mark halo", ...bar(start - before, before + size + after) }),
      svg("rect", { class: "mark whole", ...bar(start, size), ...colour }),
      svg("text", { x: CUT.bars + 10, y: y + 10 }, words.filter((word) => word).join(", ")),
    ];
    start += size;
    return piece;
  });
  return svg("svg", { viewBox: `0 0 ${CUT.width} ${cut.sizes.length * CUT.line}` }, pieces);
}

function listCuts(plan, highlight) {
  const cards = plan.cuts.map((cut) => {
    const names = new Set(cut.nodes);
    const onclick = () => highlight((row) => row.names.some((name) => names.has(name)));
    const added = `${formatCount(cut.added_macs)} added MACs`;
    return html(
      "button",
      { class: "cut", onclick },
      html("b", {}, `${plural(cut.sizes.length, "piece")} along ${cut.axis}, ${added}`),
      html("small", {}, formatNames(cut.nodes)),
      drawCut(plan, cut),
    );
  });
  fill(find("#cuts .cards"), {}, cards);
  find("#cuts").hidden = !cards.length;
}

// Line charts, with several runs on the same axes.

const CHART = { width: 560, height: 190, left: 50, right: 22, top: 8, bottom: 22 };
const SERIES_COLOURS = 6;
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];
const AXES = {
  t: { label: "Time", format: duration },
  step: { label: "Step", format: (step) => short.format(step) },
};
const MEASURES = [
  { key: "loss", title: "Loss", format: (v) => `${+v.toPrecision(4)}` },
  { key: "rate", title: "Tokens a second", format: (v) => short.format(v), fromZero: true },
  { key: "goodput", title: "Goodput", format: (v) => `${Math.round(v)}%`, fromZero: true },
  { key: "active", title: "Active replicas", format: String, fromZero: true, counts: true },
];

const seriesClass = (index) => `series-${index % SERIES_COLOURS}`;

function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= rough * 0.999);
}

function ticks(low, high, step) {
  const first = Math.ceil(low / step - 1e-9);
  const count = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length: Math.min(count, 50) }, (_, index) => (first + index) * step);
}

function timeTicks(end) {
  const rough = end / 6;
  const usual = rough >= 1 && TIME_STEPS.find((step) => step >= rough);
  return ticks(0, end, usual || (rough < 1 ? roundStep(rough) : 86400 * roundStep(rough / 86400)));
}

function valueRange(measure, values) {
  const low = measure.fromZero ? 0 : Math.min(...values);
  const high = Math.max(...values, low + 1e-3);
  const step = Math.max(roundStep((high - low) / 5), measure.counts ? 1 : 0);
  return [Math.floor(low / step) * step, Math.ceil(high / step) * step, step];
}

const pointsOf = (run, axis, key) =>
  run.curves[axis].map((x, i) => [x, run.curves[key][i]]).filter(([, y]) => y !== null);

function chart(measure, runs, axis) {
  const series = runs.map((run) => pointsOf(run, axis, measure.key));
  const dots = runs.map((run) =>
    measure.key === "loss" ? run.evaluations.map(([t, step, y]) => [{ t, step }[axis], y]) : [],
  );
  const all = [...series, ...dots].flat();
  const readout = html("span", { class: "readout" }, dots.flat().length ? "dots: held out" : "");
  const framed = (content) => panel(`chart-${measure.key}`, measure.title, readout, content);
  if (!all.length) return framed(html("p", { class: "empty" }, "Nothing to show"));

  const { width, height, left, right, top, bottom } = CHART;
  const end = Math.max(...all.map(([x]) => x), 1e-3);
  const [low, high, step] = valueRange(measure, all.map(([, y]) => y));
  const toX = (x) => left + (x / end) * (width - left - right);
  const toY = (y) => height - bottom - ((y - low) / (high - low)) * (height - top - bottom);
  const xTicks = axis === "t" ? timeTicks(end) : ticks(0, end, Math.max(1, roundStep(end / 6)));
  // A count holds from the commit before, up to the one that it was taken at.
  const segment = ([x, y], index) => {
    const [px, py] = [toX(x).toFixed(1), toY(y).toFixed(1)];
    return index === 0 ? `M${px} ${py}h0` : measure.counts ? `V${py}H${px}` : `L${px} ${py}`;
  };
  const rule = svg("line", { class: "rule", y1: top, y2: height - bottom, visibility: "hidden" });

  function point(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const px = Math.min(Math.max(((event.clientX - box.left) / box.width) * width, left), toX(end));
    const x = ((px - left) / (width - left - right)) * end;
    const nearest = (a, b) => (Math.abs(a[0] - x) <= Math.abs(b[0] - x) ? a : b);
    const values = series.map((points, index) =>
      points.length ? swatch(seriesClass(index), measure.format(points.reduce(nearest)[1])) : "",
    );
    fill(rule, { x1: px, x2: px, visibility: "visible" }, []);
    readout.replaceChildren(AXES[axis].format(axis === "t" ? x : Math.round(x)), ...values);
  }

  function leave() {
    rule.setAttribute("visibility", "hidden");
    readout.replaceChildren();
  }

  return framed(
    svg(
      "svg",
      {
        viewBox: `0 0 ${width} ${height}`,
        role: "img",
        "aria-label": measure.title,
        onpointermove: point,
        onpointerleave: leave,
      },
      ticks(low, high, step).flatMap((y) => [
        svg("line", { class: "grid", x1: left, x2: width - right, y1: toY(y), y2: toY(y) }),
        svg("text", { class: "tick end", x: left - 6, y: toY(y) + 4 }, measure.format(y)),
      ]),
      xTicks.map((x) =>
        svg("text", { class: "tick middle", x: toX(x), y: height - 5 }, AXES[axis].format(x)),
      ),
      series.map((points, index) =>
        svg("path", { class: `curve ${seriesClass(index)}`, d: points.map(segment).join("") }),
      ),
      dots.flatMap((points, index) =>
        points.map(([x, y]) =>
          svg("circle", { class: `dot ${seriesClass(index)}`, cx: toX(x), cy: toY(y), r: 3 }),
        ),
      ),
      rule,
    ),
  );
}

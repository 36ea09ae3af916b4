// The figures, the failures, the supervision tree and the latest events.

const PHASES = ["detect", "restart", "start up", "heal", "first step"];

const phaseClass = (phase) => `phase-${PHASES.indexOf(phase)}`;
const totalOf = (recovery) => PHASES.reduce((sum, phase) => sum + recovery[phase], 0);

function figures(run) {
  const training = run.replicas.filter(({ state }) => ["training", "finished"].includes(state));
  const slowest = run.slowest && `${run.slowest.replica}, ${run.slowest.ratio.toFixed(2)}× median`;
  const cells = [
    ["Step", whole.format(run.step)],
    ["Loss", run.loss?.toFixed(4)],
    ["Held-out loss", run.eval_loss?.toFixed(4)],
    ["Tokens", run.tokens ? short.format(run.tokens) : null],
    ["Tokens a second", run.rate ? whole.format(run.rate) : null],
    ["Goodput", run.goodput && `${(100 * run.goodput).toFixed(1)}%`],
    ["Replicas", `${run.live ? `${training.length} of ` : ""}${run.replicas.length}`],
    ["Failures", whole.format(run.failure_count)],
    ["Slowest replica", slowest],
    ["Time", duration(run.seconds)],
  ];
  return html(
    "dl",
    { id: "figures" },
    cells
      .filter(([, value]) => value)
      .map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}

function recoveryBar(recovery, longest) {
  let at = 0;
  const parts = PHASES.map((phase) => {
    const [x, width] = [at, recovery[phase]].map((seconds) => `${(100 * seconds) / longest}%`);
    at += recovery[phase];
    const title = svg("title", {}, `${phase}: ${duration(recovery[phase])}`);
    return svg("rect", { class: phaseClass(phase), x, width, height: "100%" }, title);
  });
  return svg("svg", { role: "img", "aria-label": "The phases of the recovery" }, parts);
}

function failures(run, { openFailure }) {
  const recovered = run.failures.filter((failure) => failure.recovery);
  const longest = Math.max(...recovered.map((failure) => totalOf(failure.recovery)), 1e-6);
  const row = (failure) =>
    html(
      "tr",
      { class: "failure", onclick: () => openFailure(failure) },
      html("td", { class: "number" }, duration(failure.t)),
      html("td", {}, html("button", { class: "link" }, failure.who)),
      html("td", {}, failure.host),
      html("td", { class: "cause", title: failure.cause }, failure.cause),
      html("td", { class: "bar" }, failure.recovery && recoveryBar(failure.recovery, longest)),
      html("td", { class: "number" }, failure.recovery && duration(totalOf(failure.recovery))),
    );
  const headings = ["At", "Who", "Host", "Cause", "Recovery", "Away"].map((text, index) =>
    html("th", { class: index % 5 === 0 && "number" }, text),
  );
  const hidden = run.failure_count - run.failures.length;
  return panel(
    "failures",
    "Failures",
    recovered.length ? PHASES.map((phase) => swatch(phaseClass(phase), phase)) : [],
    run.failures.length
      ? scroller(html("table", {}, html("tr", {}, headings), run.failures.map(row).reverse()))
      : html("p", { class: "empty" }, "None"),
    hidden > 0 && html("p", { class: "empty" }, `${hidden} earlier ones are in events.jsonl`),
  );
}

const scroller = (content) => html("div", { class: "scroller", tabindex: 0 }, content);

function tree(run) {
  const row = ({ depth, name, host, pid, state }) =>
    html(
      "tr",
      {},
      html("td", { class: `depth-${depth}` }, name),
      html("td", { class: "cause" }, host),
      html("td", { class: "number" }, pid),
      html("td", {}, swatch(stateClass(state), state)),
    );
  const content = run.program ? html("pre", {}, run.program) : html("table", {}, run.tree.map(row));
  return panel("tree", "Supervision tree", [], scroller(content));
}

function notes(run) {
  const row = ([t, text]) =>
    html(
      "tr",
      {},
      html("td", { class: "number" }, duration(t)),
      html("td", { class: "cause", title: text }, text),
    );
  const damage = run.unreadable ? `Unreadable lines: ${run.unreadable}` : "";
  const table = html("table", {}, run.notes.map(row).reverse());
  return panel("notes", "Latest events", damage, scroller(table));
}

function failureDialog(failure, { traceback, log }) {
  const block = (title, text) => text && [html("h3", {}, title), html("pre", {}, text)];
  const phases = PHASES.map(
    (phase) =>
      failure.recovery && swatch(phaseClass(phase), `${phase} ${duration(failure.recovery[phase])}`),
  );
  const dialog = html(
    "dialog",
    { onclose: () => dialog.remove() },
    html(
      "header",
      {},
      html("h2", {}, [failure.who, failure.host, duration(failure.t)].filter(Boolean).join(" · ")),
      html("button", { onclick: () => dialog.close() }, "Close"),
    ),
    html("p", {}, failure.cause),
    html("div", { class: "aside" }, phases),
    block("Traceback", traceback),
    block("The end of its output", log),
  );
  return dialog;
}

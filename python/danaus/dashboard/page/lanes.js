// One lane for each replica: its states over time, and its failures.

const LANE_STATES = ["starting", "healing", "training", "down", "no host", "finished", "given up"];
const CROWDED_LANES = 12;

function laneDrawing(run, replica, openFailure) {
  const percent = (seconds) => `${(100 * seconds) / (run.seconds || 1)}%`;
  const spans = replica.lane.map(([from, to, state]) =>
    svg(
      "rect",
      { class: stateClass(state), x: percent(from), width: percent(to - from), height: "100%" },
      svg("title", {}, `${state} for ${duration(to - from)}, from ${duration(from)}`),
    ),
  );
  const marks = run.failures
    .filter((failure) => failure.replica === replica.number)
    .map((failure) =>
      svg(
        "rect",
        {
          class: "mark",
          x: percent(failure.t),
          width: 3,
          height: "100%",
          onclick: () => openFailure(failure),
        },
        svg("title", {}, failure.cause),
      ),
    );
  return svg("svg", { role: "img", "aria-label": `Replica ${replica.number}` }, spans, marks);
}

function lanes(run, { openFailure, kill }) {
  const killButton = (replica) =>
    html(
      "button",
      {
        class: "kill",
        "aria-label": `Kill replica ${replica.number}`,
        disabled: !["starting", "healing", "training"].includes(replica.state),
        onclick: () => kill(replica),
      },
      "Kill",
    );
  const number = (text, more = "") => html("td", { class: `number ${more}` }, `${text}`);
  const row = (replica) =>
    html(
      "tr",
      {},
      number(replica.number),
      html("td", {}, swatch(stateClass(replica.state), replica.state)),
      html("td", { class: "lane" }, laneDrawing(run, replica, openFailure)),
      number(replica.failures),
      number(replica.heals),
      number(
        replica.busy === null ? "" : duration(replica.busy),
        run.slowest?.replica === replica.number ? "slowest" : "",
      ),
      kill && html("td", {}, killButton(replica)),
    );
  const axis = svg(
    "svg",
    {},
    timeTicks(run.seconds || 1).map((t) =>
      svg(
        "text",
        { class: "tick middle", x: `${(100 * t) / (run.seconds || 1)}%`, y: 11 },
        duration(t),
      ),
    ),
  );
  const heading = (text, title) => html("th", { class: "number", title }, text);
  return panel(
    "lanes",
    "Replicas",
    [...LANE_STATES.map((state) => swatch(stateClass(state), state)), swatch("mark", "failure")],
    html(
      "table",
      { class: run.replicas.length > CROWDED_LANES && "crowded" },
      html(
        "tr",
        {},
        heading("#"),
        html("th", {}, "State"),
        html("th", { class: "lane" }, axis),
        heading("Failures"),
        heading("Heals"),
        heading("Own work", "For each commit, without its waits for the others"),
        kill && html("th"),
      ),
      run.replicas.map(row),
    ),
  );
}

// A report has its runs in the page. A dashboard asks its server for one, again and again.

const POLL_MS = 1000;
const embedded = JSON.parse(document.getElementById("runs").textContent);
const view = { runs: embedded ?? [], chosen: 0, axis: "t", trouble: "" };
const regions = new Map();
const page = document.body.appendChild(html("main"));

async function ask(path, method = "GET") {
  const token = new URLSearchParams(location.search).get("token");
  const response = await fetch(path, { method, headers: { Authorization: `Bearer ${token}` } });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

function change(changes) {
  Object.assign(view, changes);
  draw();
}

const complain = (error) => change({ trouble: error.message });

async function openFailure(failure) {
  const details = failure.details ?? (await (await ask(`api/failures/${failure.number}`)).json());
  document.body.appendChild(failureDialog(failure, details)).showModal();
}

function kill(replica) {
  if (confirm(`Kill replica ${replica.number}? It will restart, and heal from the others.`))
    ask(`api/kill/${replica.number}/${replica.incarnation}`, "POST").catch(complain);
}

function topBar(run) {
  const choice = (content, pressed, changes) =>
    html("button", { "aria-pressed": `${pressed}`, onclick: () => change(changes) }, content);
  const names = view.runs.map((each, index) =>
    choice(swatch(seriesClass(index), each.name), index === view.chosen, { chosen: index }),
  );
  const axes = Object.entries(AXES).map(([axis, { label }]) =>
    choice(label, axis === view.axis, { axis }),
  );
  const status = view.trouble || (run.live && !embedded ? "live" : run.live ? "running" : "over");
  return html(
    "header",
    { id: "top" },
    html("h1", {}, "Danaus"),
    html("div", { id: "names" }, names.length > 1 ? names : run.name),
    html("span", { id: "status", role: "status", class: view.trouble ? "trouble" : status }, status),
    run.step > 0 && html("div", { class: "choices" }, axes),
  );
}

// Only what has changed is replaced, and not under the pointer's press, or a click would be lost.
function place(name, inputs, build) {
  const key = JSON.stringify(inputs);
  const old = regions.get(name);
  if (old?.key === key || (old?.node.matches(":active") && !embedded)) return;
  const node = build() || html("div", { hidden: "" });
  const scrolled = old?.node.querySelector(".scroller")?.scrollTop;
  if (old) old.node.replaceWith(node);
  else page.append(node);
  if (scrolled) node.querySelector(".scroller")?.scrollTo(0, scrolled);
  regions.set(name, { key, node });
}

function draw() {
  const { runs, chosen, axis, trouble } = view;
  const run = runs[chosen];
  if (!run) return;
  const trains = run.replicas.length > 0 || run.step > 0;
  const actions = {
    openFailure: (failure) => openFailure(failure).catch(complain),
    kill: run.live && !embedded && !trouble && kill,
  };
  const now = [chosen, run.seconds, run.live, run.eval_loss];
  document.title = `${runs.map((each) => each.name).join(", ")} · Danaus`;
  place("top", [chosen, axis, trouble, run.live, run.step > 0], () => topBar(run));
  place("figures", now, () => trains && figures(run));
  for (const measure of MEASURES)
    place(measure.key, [axis, now], () => trains && chart(measure, runs, axis));
  place("lanes", [now, trouble], () => trains && lanes(run, actions));
  place("failures", [chosen, run.failures], () => failures(run, actions));
  place("tree", [run.tree, run.program], () => tree(run));
  place("notes", [run.notes, run.unreadable], () => notes(run));
  page.classList.toggle("program", !trains);
}

async function poll() {
  const began = performance.now();
  try {
    change({ runs: [await (await ask("api/run")).json()], trouble: "" });
  } catch {
    change({ trouble: "no answer: the run or its dashboard has ended" });
  }
  // A long run takes longer to sum up, and its host has better things to do.
  setTimeout(poll, Math.max(POLL_MS, 10 * (performance.now() - began)));
}

if (embedded) draw();
else poll();

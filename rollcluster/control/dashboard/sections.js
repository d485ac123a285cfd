// The details above and below the charts. A section with nothing to show is left out.

import {html} from "./dom.js";
import {
  age, badge, clock, count, counted, duration, megabytes, releaseIdentity, releaseName,
} from "./format.js";
import {allIncidents, incidentEntry, troubleWith} from "./incidents.js";
import {allRollouts, rolloutEntry} from "./rollouts.js";

const LISTED = 6;  // of rollouts, of requests in flight, and of streams
const INCIDENTS_LISTED = 4;
const SLOW_SECONDS = 1;  // quicker requests would come and go faster than anyone can read

export const sectionsAbove = status => [incidents, release].map(make => make(status));
export const sectionsBelow = status =>
  [slowRequests, workers, streams, services, hosts, rollouts].map(make => make(status));

function section(id, title, hint, ...content) {
  return html("section", {id}, html("h2", {}, title, hint && html("small", {}, hint)), ...content);
}

// `columns` has a function for each heading, from a row to its cell.
function table(rows, keyOf, columns) {
  const line = row => html("tr", {"data-key": keyOf(row)},
    Object.values(columns).map(cell => html("td", {}, cell(row))));
  return html("table", {},
    html("thead", {}, html("tr", {}, Object.keys(columns).map(name => html("th", {}, name)))),
    html("tbody", {}, rows.map(line)));
}

const prose = text => html("span", {class: "prose"}, text);
const isImporting = worker => worker.pool === "importing";  // it has no slot yet
const slotOf = worker => isImporting(worker) ? "new" : `${worker.pool} ${worker.id}`;

function incidents(status) {
  const entries = allIncidents(status).map(incident => incidentEntry(incident, status));
  if (entries.length === 0) return null;
  const rest = entries.splice(INCIDENTS_LISTED);
  return section("incidents", "Incidents", "of the last hour", entries,
    rest.length > 0 && html("details", {}, html("summary", {}, `${rest.length} more`), rest));
}

function release(status) {
  const {release, generation, on_disk, on_disk_is, awaiting_restart, rollback} = status;
  if (!release) return null;
  const fact = (name, ...text) => [html("dt", {"data-key": name}, name), html("dd", {"data-key": name}, ...text)];
  const kept = rollback.kept_until && `, kept in memory until ${clock(rollback.kept_until)}`;
  const warning = release => {
    const trouble = troubleWith(release, status);
    return trouble && badge(` had ${trouble}`, "warn");
  };
  return section("release", "Release", null, html("dl", {},
    fact("Serving", releaseIdentity(release), `, as generation ${generation}`),
    on_disk && fact("On disk", releaseIdentity(on_disk), " ", badge(on_disk_is, "warn")),
    rollback.refusal ? fact("No rollback", rollback.refusal)
      : rollback.release && fact("Previous", releaseIdentity(rollback.release), kept, warning(rollback.release)),
    rollback.earlier.length > 0 &&
      fact("Earlier", rollback.earlier.map(each => html("div", {}, releaseName(each), warning(each)))),
    awaiting_restart.length > 0 && fact("Needs a restart", awaiting_restart.join(", "))));
}

function workers({workers, at_strength}) {
  if (workers.length === 0) return section("workers", "Workers", null, "None is running.");
  const silence = worker => badge(`silent for ${age(worker.silent)}`, at_strength ? "warn" : "bad");
  const isWeb = worker => worker.pool === "web" || isImporting(worker);
  return section("workers", "Workers", null, table(workers, w => `${slotOf(w)} ${w.pid}`, {
    Worker: slotOf,
    State: w => w.silent ? silence(w) : isImporting(w) ? badge("importing", "busy") : badge(w.state),
    Generation: w => w.generation,
    Pid: w => w.pid ?? "-",
    Uptime: w => age(w.uptime),
    CPU: w => `${count(w.cpu_percent)}%`,
    Memory: w => w.memory ? megabytes(w.memory) : "-",
    Connections: w => isWeb(w) ? count(w.connections) : "-",
    "In flight": w => isWeb(w) ? count(w.in_flight) : "-",
    Requests: w => isWeb(w) ? count(w.requests) : counted(w.task_calls, "call"),
    Errors: w => isWeb(w) ? count(w.errors) : counted(w.task_faults, "fault"),
  }));
}

const slowRequests = status => inFlight(status, false, "running", "Slow requests", "not answered yet");
const streams = status => inFlight(status, true, "streams", "Streams", "being answered, so their age is no fault");

function inFlight({workers}, areStreams, id, title, hint) {
  const oldest = workers
    .flatMap(worker => worker.running.map((request, place) => ({...request, worker, place})))
    .filter(request => request.age >= SLOW_SECONDS && request.is_stream === areStreams)
    .sort((a, b) => b.age - a.age);
  if (oldest.length === 0) return null;
  if (oldest.length > LISTED) hint += `; the oldest ${LISTED}`;
  return section(id, title, hint, table(oldest.slice(0, LISTED), r => `${r.worker.pid} ${r.place}`, {
    Request: r => prose(`${r.method} ${r.path}`),
    Age: r => duration(r.age),
    Worker: r => slotOf(r.worker),
    Pid: r => r.worker.pid,
  }));
}

function services({services, totals}) {
  const rows = Object.entries(services).map(([name, service]) => ({name, ...service}));
  if (rows.length === 0) return null;
  const indices = named => prose(Object.entries(named)
    .map(([name, {value, enforced}]) => `${name}=${value}${enforced ? "!" : ""}`).join(" "));
  const hint = `${counted(totals.task_calls, "call")}, ${counted(totals.task_faults, "fault")}; ! marks an enforced index`;
  return section("services", "Services", hint, table(rows, service => service.name, {
    Service: s => s.name,
    State: s => s.state === "running" ? badge(s.state, "good") : badge(s.state),
    Workers: s => `${s.serving} of ${s.workers}`,
    Queued: s => count(s.queued),
    Performance: s => indices(s.performance),
    Resources: s => indices(s.resources),
  }));
}

function hosts({fleet, nodes, state, release}) {
  if (!fleet) return null;
  const keyOf = ({name, app}) => `${name} ${app}`;
  const others = new Map(fleet.hosts.map(host => [keyOf(host), host]));
  const own = {state, health: {release}, isOwn: true};
  // A host that is lost is no longer among the nodes, and this one is not among the others.
  const rows = new Map(nodes.map(node => [keyOf(node), {...node, ...others.get(keyOf(node)) ?? own}]));
  for (const [key, host] of others) if (!rows.has(key)) rows.set(key, host);
  const hint = !fleet.connected && "NATS is out of reach, so the others' states are not known";
  return section("hosts", "Hosts", hint, table([...rows.values()], keyOf, {
    Host: h => h.isOwn ? `${h.name} (this one)` : h.name,
    App: h => h.app,
    State: h => h.lost_at ? badge(`lost at ${clock(h.lost_at)}`, "bad") : badge(h.state),
    Release: h => h.health.release ? releaseName(h.health.release) : "-",
    Generation: h => h.generation,
    Weight: h => h.weight ?? "-",
    Addresses: h => prose(h.addresses?.join(" ")),
    Services: h => prose(h.services?.join(" ")),
  }));
}

function rollouts(status) {
  const newest = allRollouts(status).slice(-LISTED).reverse();
  return section("rollouts", "Rollouts", null, newest.map(rollout => rolloutEntry(rollout)));
}

"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const everyEnd = data.ends.map((_, i) => i);
// Past this many edges the graph draws only those of the end that is picked.
const mostEdges = 4000;

let shown = everyEnd;
// picked is [], [end] or [sender, receiver], as indexes of data.ends.
let picked = [];
let cellSize = 16;
let highlightGraph = () => {};

// Names are written by others, so they only ever become text nodes, with
// control characters and changes of writing direction spelled out.
function plain(text) {
  return text.replace(/\p{C}/gu, (c) => "\\u" + c.codePointAt(0).toString(16).padStart(4, "0"));
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(2).map((child) => (typeof child === "string" ? plain(child) : child)));
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const cellAt = (from, to) => data.cells?.[data.grid[from][to]];
const isOpen = (cell) => cell !== undefined && cell.kind !== "denied" && cell.kind !== "forbidden";
const byRule = (cell) => cell?.kind === "allowed" || cell?.kind === "partial";
const observed = data.ends.some((end) => end.reported);
const traffic = Map.groupBy(data.traffic ?? [], (entry) => entry.from * data.ends.length + entry.to);
const seenAt = (from, to) => traffic.get(from * data.ends.length + to) ?? [];
const hasEdge = (from, to) => seenAt(from, to).length > 0 || (byRule(cellAt(from, to)) && kindAt(from, to) !== "unknown");
const seenKinds = { deny: "blocked", cut: "blocked", audit: "audited", allow: "used" };

// kindAt lays what was observed over what policy allows. A denial that policy has since lifted is history.
function kindAt(from, to) {
  const cell = cellAt(from, to);
  const seen = seenAt(from, to);
  const passed = (entry) => seen.some((other) => other.verdict === "allow" && other.title === entry.title && other.last >= entry.last);
  const kinds = seen.filter((entry) => entry.verdict === "allow" || !passed(entry)).map((entry) => seenKinds[entry.verdict]);
  const worst = ["blocked", "audited", "used"].find((kind) => kinds.includes(kind));
  if (worst || !cell) return worst;
  if (data.ends[from].unread || data.ends[to].unread) return "unknown";
  return byRule(cell) && (data.ends[from].reported || data.ends[to].reported) ? "unused" : cell.kind;
}

const isService = (i) => data.ends[i].kind === "service";
const prefixOf = (i) => (isService(i) ? "service:" : data.ends[i].namespace ? `${data.ends[i].namespace}/` : "");
const groupOf = (i) => (isService(i) ? "Services" : (data.ends[i].namespace ?? "outside"));
const nameOf = (i) => (data.ends[i].except ? "rest of " : "") + data.ends[i].name;
const ownName = (i) => nameOf(i).slice(prefixOf(i).length);
const clip = (text, length) => (text.length > length ? text.slice(0, Math.max(0, length - 1)) + "…" : text);
const hint = (text) => ($("#hint").textContent = plain(text));
const portsAt = (from, to) => (data.ends[from].unread || data.ends[to].unread ? "unknown" : (cellAt(from, to)?.ports ?? "not evaluated"));
const pairText = (from, to) => `${nameOf(from)} → ${nameOf(to)}: ${portsAt(from, to)}`;

// groups returns the runs of shown ends that share a namespace.
function groups() {
  const runs = [];
  shown.forEach((end, position) => {
    if (runs.at(-1)?.name !== groupOf(end)) runs.push({ name: groupOf(end), start: position, ends: [] });
    runs.at(-1).ends.push(end);
  });
  return runs;
}

// The panel

function decisions(title, side) {
  return [
    html("h3", {}, title),
    ...data.sides[side].map((r) =>
      html("div", { class: r.allowed ? "decision allows" : "decision" },
        html("strong", {}, `${r.allowed ? "Allows" : "Denies"} ${r.ports}`),
        html("div", {}, r.because),
        r.rule ? html("dl", {}, r.rule.map(([term, value]) => [html("dt", {}, term), html("dd", {}, value)])) : [])),
  ];
}

// yaml writes each line on its own, since plain would spell out a line break.
function yaml(title, text) {
  const block = html("pre", {});
  block.append(text.split("\n").map(plain).join("\n"));
  return [html("h3", {}, title), block];
}

// Values are written as JSON, which is YAML too, and keeps any label a string.
function policyText(end, name, direction, rules, latch) {
  const { namespace, selector, audited } = data.ends[end];
  const [type, field] = direction === 1 ? ["Egress", "egress"] : ["Ingress", "ingress"];
  const valid = name.toLowerCase().replace(/[^a-z0-9]+/g, "-").slice(0, 240).replace(/-$/, "");
  return [
    latch ? "apiVersion: latch-policy.github.io/v1alpha1\nkind: LatchNetworkPolicy" : "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy",
    `metadata:\n  namespace: ${JSON.stringify(namespace)}\n  name: ${valid}`,
    ...(rules && audited[direction] ? ["  labels: {latch-mode: audit}"] : []),
    `spec:\n  podSelector: ${JSON.stringify(selector)}\n  policyTypes: [${type}]`,
    ...(rules ? [`  ${field}:`, rules] : []),
  ].join("\n");
}

// peerOf returns how a policy in a namespace names an end, or nothing if it cannot.
function peerOf(end, namespace, entry) {
  const e = data.ends[end];
  const there = e.namespace === namespace ? {} : { namespaceSelector: { matchLabels: { "kubernetes.io/metadata.name": e.namespace } } };
  if (e.kind === "workload") return e.selector ? { ...there, podSelector: e.selector } : e.unread ? there : undefined;
  if (e.kind === "service") return { service: { namespace: e.namespace, name: e.name.split("/").at(-1) } };
  if (e.kind === "domain" || entry.domain) return { domainNames: [entry.domain ?? e.name] };
  if (e.kind === "nodes") return { nodeSelector: {} };
  if (!entry.address) return { ipBlock: { cidr: e.name, except: e.except } };
  return { ipBlock: { cidr: entry.address + (entry.address.includes("/") ? "" : entry.address.includes(":") ? "/128" : "/32") } };
}

// opening returns a policy for each side that objects to an entry.
function opening(from, to, entry) {
  return [[1, from, to, "to"], [0, to, from, "from"]].flatMap(([direction, own, other, towards]) => {
    const { namespace, selector, unread } = data.ends[own];
    if (!entry.objects[direction] || isService(own)) return [];
    if (unread) return html("p", {}, `The owner of ${namespace} must allow it.`);
    const peer = peerOf(other, namespace, entry);
    if (!selector || !peer) return html("p", {}, "No rule can name these pods alone: give them a label.");
    const ports = entry.port ? `\n      ports: [{protocol: ${JSON.stringify(entry.protocol)}, port: ${entry.port}}]` : "  # on every port, unless you add ports";
    const text = policyText(own, `allow-${ownName(own)}-${towards}-${nameOf(other)}-${entry.port ?? "all"}`, direction,
      `    - ${towards}: [${JSON.stringify(peer)}]${ports}`, peer.service || peer.domainNames || peer.nodeSelector);
    return yaml(`To open it, apply in ${namespace}`, text);
  });
}

function changes(from, to, cell) {
  const objections = seenAt(from, to).filter((entry) => entry.verdict !== "allow");
  const sides = (direction) => cell?.cases.flatMap((c) => data.sides[direction === 1 ? c.egress : c.ingress]) ?? [];
  const known = !data.ends[from].unread && !data.ends[to].unread;
  if (objections.length === 0 && cell && !isOpen(cell) && known) objections.push({ objects: [0, 1].map((direction) => !sides(direction).some((r) => r.allowed)) });
  const found = objections.slice(0, 4).flatMap((entry) => opening(from, to, entry));
  if (found.length > 0 && cell?.kind === "forbidden") found.unshift(html("p", {}, "A namespace's policy cannot lift a denial of the Admin tier."));
  if (!isOpen(cell) || !known) return found;
  const removals = new Set([...sides(0), ...sides(1)].flatMap((r) => r.removal ?? []));
  if (removals.size > 0) return [...found, ...yaml("To close it, remove a rule, if nothing else needs that", [...removals].join("\n"))];
  const [own, direction] = data.ends[to].selector ? [to, 0] : [from, 1];
  if (!data.ends[own].selector) return found;
  return [...found, ...yaml("To close it, isolate the pods, once rules allow what they need", policyText(own, `isolate-${ownName(own)}`, direction))];
}

function pairDetail(from, to) {
  const cell = cellAt(from, to);
  const title = html("h2", {}, `${nameOf(from)} → ${nameOf(to)}`);
  const words = { deny: "Denied", cut: "Cut", audit: "Denied after audit:", allow: "Used:" };
  const seen = seenAt(from, to).map((entry) => html("div", { class: "decision" },
    html("strong", { class: `key ${seenKinds[entry.verdict]}` }, `${words[entry.verdict]} ${entry.title}`), html("div", {}, entry.times), html("div", {}, entry.why)));
  if (kindAt(from, to) === "unused") seen.push(html("p", { class: "key unused" }, "No connection was seen in the covered period."));
  const unread = [from, to].find((end) => data.ends[end].unread);
  if (unread !== undefined) return [title, ...seen, html("p", { class: "key unknown" }, `You may not read ${data.ends[unread].namespace}, so what policy allows is unknown.`), ...changes(from, to, cell)];
  if (!cell) return [title, ...seen, html("p", {}, "Not evaluated: no policy can apply here, a Service has no backend, or the pair is outside the chosen namespaces.")];
  return [
    title,
    html("p", { class: `key ${cell.kind}` }, isOpen(cell) ? `Open ports: ${cell.ports}` : "No port is open"),
    ...seen,
    ...cell.cases.flatMap((c) => [
      ...(c.example ? [html("h4", {}, `Such as ${c.example}: ${c.ports}`)] : []),
      ...decisions(`Egress from ${nameOf(from)}`, c.egress),
      ...decisions(`Ingress to ${nameOf(to)}`, c.ingress),
    ]),
    ...changes(from, to, cell),
  ];
}

function endDetail(end) {
  const list = (title, pairWith) => {
    const peers = everyEnd.filter((peer) => hasEdge(...pairWith(peer)) || (isOpen(cellAt(...pairWith(peer))) && kindAt(...pairWith(peer)) !== "unknown"));
    peers.sort((a, b) => byRule(cellAt(...pairWith(b))) - byRule(cellAt(...pairWith(a))));
    return [html("h3", {}, `${title} (${peers.length})`), ...peers.map((peer) => {
      const pair = pairWith(peer);
      return html("button", { class: `peer key ${kindAt(...pair)}`, onclick: () => pick(pair) }, nameOf(peer), html("small", {}, portsAt(...pair)));
    })];
  };
  const { workload, kind, except } = data.ends[end];
  return [
    html("h2", {}, nameOf(end)),
    html("p", {}, workload ?? (kind === "workload" ? "a standalone pod" : kind), except ? ` without ${except.join(", ")}` : ""),
    ...list("Reaches", (peer) => [end, peer]),
    ...list("Is reached by", (peer) => [peer, end]),
  ];
}

function pick(ends) {
  picked = ends;
  const help = [
    html("h2", {}, "Click to see why"),
    html("p", {}, "A cell or an arrow shows the rule that decides each side. A name lists all that it reaches and is reached by."),
    html("p", {}, "Arrows are what rules allow. An amber dot marks an end with connections that are open only because nothing isolates them."),
  ];
  $("#detail").replaceChildren(...(ends.length === 2 ? pairDetail(...ends) : ends.length === 1 ? endDetail(ends[0]) : help));
  highlightGraph(ends);
  highlightGrid(ends);
}

// The grid

function drawGrid() {
  cellSize = shown.length > 40 ? 16 : 20;
  $("#sheet").style.setProperty("--cell", `${cellSize}px`);
  const labels = () => groups().flatMap((group, n) => group.ends.map((end) =>
    html("div", { class: n % 2 ? "label" : "label band", title: plain(nameOf(end)), onclick: () => pick([end]) },
      prefixOf(end) ? html("span", {}, prefixOf(end)) : [], ownName(end))));
  $("#rows").replaceChildren(...labels());
  $("#columns").replaceChildren(...labels());
  $("#lines").replaceChildren(...groups().flatMap(({ start }) => ["top", "left"].map((edge) =>
    html("div", { style: `${edge}: ${start * cellSize}px; border-${edge}-width: 1px` }))));

  // One pixel a cell, which the style enlarges.
  const canvas = $("#cells canvas");
  canvas.width = canvas.height = shown.length;
  const context = canvas.getContext("2d");
  const style = getComputedStyle(document.documentElement);
  const colours = {};
  shown.forEach((from, row) => shown.forEach((to, column) => {
    const kind = kindAt(from, to);
    context.fillStyle = colours[kind] ??= style.getPropertyValue(`--${kind}`) || "#fff";
    context.fillRect(column, row, 1, 1);
  }));
}

function highlightGrid([from, to = from]) {
  const [row, column] = [shown.indexOf(from), shown.indexOf(to)];
  $("#cells").style.setProperty("--row", row);
  $("#cells").style.setProperty("--column", column);
  $("#across").hidden = row < 0;
  $("#down").hidden = column < 0;
  $("#mark").hidden = row < 0 || column < 0 || picked.length < 2;
  document.querySelectorAll(".label.lit").forEach((label) => label.classList.remove("lit"));
  $("#rows").children[row]?.classList.add("lit");
  $("#columns").children[column]?.classList.add("lit");
  $("#mark").scrollIntoView({ block: "nearest", inline: "nearest" });
}

function pairUnder(event) {
  const box = $("#cells").getBoundingClientRect();
  const at = (offset) => shown[Math.min(shown.length - 1, Math.max(0, Math.floor(offset / cellSize)))];
  return [at(event.clientY - box.top), at(event.clientX - box.left)];
}

function moveInGrid(event) {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step || shown.length === 0) return;
  event.preventDefault();
  pick(step.map((by, axis) => shown[Math.min(shown.length - 1, Math.max(0, shown.indexOf(picked[axis] ?? picked[0]) + by))]));
}

// The graph: ends on a ring, by namespace, with edges bundled between namespaces.

const polar = (angle, radius) => [Math.sin(angle) * radius, -Math.cos(angle) * radius];

function ring() {
  const runs = groups();
  const slots = Math.max(1, shown.length + runs.length);
  const fontSize = shown.length > 90 ? 10 : 12;
  // A namespace that is too small to carry its name on the ring puts it in its labels.
  const cramped = (run) => (run.ends.length + 0.6) / slots < (run.name.length * 6.2) / (shown.length > 90 ? 2300 : 1150);
  const label = (end, run) => clip(plain(cramped(run) ? nameOf(end) : ownName(end)), 24);
  const longest = Math.max(0, ...runs.flatMap((run) => run.ends.map((end) => label(end, run).length)));
  const margin = 32 + longest * fontSize * 0.56;
  const room = Math.min($("#graph").clientWidth, $("#graph").clientHeight) / 2 - margin - 2;
  // The ring grows past the window rather than let its labels overlap.
  const radius = Math.max(room, 90, (slots * fontSize) / (2 * Math.PI) - 26);
  const step = (2 * Math.PI) / slots;
  const places = new Map();
  runs.forEach((run, n) => {
    run.middle = (run.start + n + (run.ends.length + 1) / 2) * step;
    run.title = cramped(run) ? "" : run.name;
    run.ends.forEach((end, k) => places.set(end, { angle: (run.start + n + k + 1) * step, run, label: label(end, run) }));
  });
  return { runs, places, radius, step, fontSize, half: radius + margin };
}

function drawArc(run, n, { radius, step }) {
  const sweep = Math.min(6.2, (run.ends.length + 0.6) * step);
  const r = radius + 15;
  // Text on the lower half runs the other way, to stand upright.
  const turn = Math.cos(run.middle) < 0 ? -1 : 1;
  const d = `M${polar(run.middle - (turn * sweep) / 2, r)}A${r},${r} 0 ${+(sweep > Math.PI)} ${+(turn > 0)} ${polar(run.middle + (turn * sweep) / 2, r)}`;
  return svg("g", {}, svg("title", {}, run.name), svg("path", { id: `arc${n}`, class: "arc", d }),
    svg("text", { class: "group" }, svg("textPath", { href: `#arc${n}`, startOffset: "50%" }, clip(run.title, Math.floor((sweep * r) / 6.2)))));
}

function drawNode(end, { places, radius, fontSize }) {
  const { angle, label } = places.get(end);
  const left = angle > Math.PI;
  const open = data.ends[end].kind === "workload" && everyEnd.some((peer) => [cellAt(end, peer), cellAt(peer, end)].some((c) => c?.kind === "default"));
  return svg("g", {
    class: open ? "node open" : "node",
    transform: `rotate(${(angle * 180) / Math.PI - 90}) translate(${radius})`,
    onclick: () => pick([end]),
    onmouseenter: () => { hint(nameOf(end)); if (picked.length === 0) highlightGraph([end]); },
    onmouseleave: () => { if (picked.length === 0) highlightGraph([]); },
  },
  svg("circle", { r: fontSize * 0.3 }),
  svg("text", { x: left ? -27 : 27, "font-size": fontSize, "text-anchor": left ? "end" : "start", transform: left ? "rotate(180)" : "" }, label));
}

function drawEdge(from, to, { places, radius, step }) {
  const [a, b] = [places.get(from), places.get(to)];
  const bend = (place, other) => {
    if (from === to) return polar(place.angle + (other === "end" ? -1 : 1) * Math.min(step, 0.12), radius - 40);
    if (a.run === b.run) return polar(place.angle, radius * Math.max(0.3, 0.86 - Math.abs(a.angle - b.angle) * 0.5));
    return polar((place.angle + 2 * place.run.middle) / 3, radius * 0.42);
  };
  const [start, first, second, tip] = [polar(a.angle, radius - 4), bend(a, "end"), bend(b, "start"), polar(b.angle, radius - 5)];
  const d = `M${start}C${first} ${second} ${tip}`;
  const heading = (Math.atan2(tip[1] - second[1], tip[0] - second[0]) * 180) / Math.PI;
  return svg("g", { class: `edge ${kindAt(from, to)}`, onclick: () => pick([from, to]), onmouseenter: () => hint(pairText(from, to)) },
    svg("path", { d }), svg("path", { d, class: "target" }),
    svg("polygon", { points: "1,0 -8,3.2 -8,-3.2", transform: `translate(${tip}) rotate(${heading})` }));
}

function drawGraph() {
  const layout = ring();
  let pairs = shown.flatMap((from) => shown.filter((to) => hasEdge(from, to)).map((to) => [from, to]));
  if (pairs.length > mostEdges) {
    hint(`${pairs.length} arrows are too many to draw: point at a name, or filter`);
    pairs = [];
  }
  const nodes = new Map(shown.map((end) => [end, drawNode(end, layout)]));
  // What most ends reach, such as DNS, is drawn faintly so that it does not hide the rest.
  const arriving = new Map();
  for (const [, to] of pairs) arriving.set(to, (arriving.get(to) ?? 0) + 1);
  const edges = pairs.map(([from, to]) => {
    const edge = drawEdge(from, to, layout);
    edge.classList.toggle("common", arriving.get(to) > Math.max(30, shown.length / 3));
    return edge;
  });
  const lit = svg("g", {});
  const { half } = layout;
  const picture = svg("svg", {
    width: 2 * half, height: 2 * half, viewBox: [-half, -half, 2 * half, 2 * half].join(" "),
    style: `--strength: ${Math.max(0.25, Math.min(0.8, 13 / Math.sqrt(pairs.length + 1)))}`,
    onclick: (event) => { if (event.target === picture) pick([]); },
  }, layout.runs.map((run, n) => drawArc(run, n, layout)), svg("g", {}, edges), lit, [...nodes.values()]);
  $("#graph").replaceChildren(picture);
  $("#graph").scrollTo(half - $("#graph").clientWidth / 2, half - $("#graph").clientHeight / 2);

  highlightGraph = (ends) => {
    const around = ends.length === 1 ? shown.flatMap((peer) => [[ends[0], peer], [peer, ends[0]]]) : ends.length === 2 ? [ends] : [];
    const drawn = around.filter((pair) => pair.every((end) => nodes.has(end)) && (hasEdge(...pair) || isOpen(cellAt(...pair))));
    const touched = new Set([...ends, ...drawn.flat()]);
    lit.replaceChildren(...drawn.map((pair) => drawEdge(...pair, layout)));
    for (const edge of lit.children) edge.classList.add("lit");
    for (const [end, node] of nodes) node.classList.toggle("lit", touched.has(end));
    picture.classList.toggle("focused", ends.length > 0);
  };
}

// The frame

function draw() {
  const wanted = $("#filter").value.trim().toLowerCase();
  const matching = everyEnd.filter((end) => nameOf(end).toLowerCase().includes(wanted));
  const matches = new Set(matching);
  shown = everyEnd.filter((end) => matches.has(end) || matching.some((m) => hasEdge(m, end) || hasEdge(end, m)));
  const workloads = everyEnd.filter((end) => data.ends[end].kind === "workload");
  $("#summary").textContent = wanted
    ? `matching: ${matching.length}, linked to them by rules: ${shown.length - matching.length}`
    : `workloads: ${workloads.length}, namespaces: ${new Set(workloads.map(groupOf)).size}`;
  hint("");
  drawGrid();
  drawGraph();
  pick(picked);
}

function show(view) {
  $("main").className = view;
  for (const button of document.querySelectorAll("nav button")) button.setAttribute("aria-pressed", button.dataset.view === view);
  draw();
}

$("#namespaces").append(...[...new Set(data.ends.flatMap((end) => end.namespace ?? []))].map((name) => html("option", { value: `${name}/` })));
$("#notes").append(...data.notes.map((note) => html("li", {}, note)));
for (const key of document.querySelectorAll(".observed")) key.hidden = !observed;
$("#filter").oninput = draw;
$("#cells").onclick = (event) => pick(pairUnder(event));
$("#cells").onmousemove = (event) => hint(pairText(...pairUnder(event)));
$("#grid").onkeydown = moveInGrid;
for (const button of document.querySelectorAll("nav button")) button.onclick = () => show(button.dataset.view);
addEventListener("keydown", (event) => event.key === "Escape" && pick([]));
addEventListener("resize", draw);
show(data.ends.length <= 30 && innerWidth >= 1400 ? "both" : "graph");

// Plays the frames that replay.py recorded. Text from the run only ever becomes textContent.
const byId = id => document.getElementById(id);
const {points, frames} = JSON.parse(byId("recording").textContent);
const dots = [...document.querySelectorAll(".node")], events = [...byId("events").rows];
const slider = byId("time"), button = byId("play");
const RADIUS = 170, LANE = 5, FRAME_MS = 150, DOWN = -1, SIDE_COLOURS = 4;
let chosen = null, timer = null;

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function chord(from, to, slack) {
  const [x1, y1] = points[from], [x2, y2] = points[to];
  const pull = Math.max(0, 1 - Math.hypot(x2 - x1, y2 - y1) / (2 * RADIUS)) * 0.5 + slack;
  return `M${x1} ${y1}Q${(x1 + x2) / 2 * pull} ${(y1 + y2) / 2 * pull} ${x2} ${y2}`;
}

// Along the ring, if it passes over only nodes that are down or cut off. A wrong successor cuts across.
function successorPath(states, from, to, lane) {
  for (let place = (from + 1) % points.length; place !== to; place = (place + 1) % points.length) {
    if (states[place][0] === states[from][0]) return chord(from, to, 0.45);
  }
  const radius = RADIUS - LANE * lane;
  const [x1, y1, x2, y2] = [...points[from], ...points[to]].map(each => each * radius / RADIUS);
  return `M${x1} ${y1}A${radius} ${radius} 0 ${x1 * y2 - y1 * x2 < 0 ? 1 : 0} 1 ${x2} ${y2}`;
}

function drawRing(frame, states) {
  const lines = [], isShown = (...ends) => chosen === null || ends.includes(chosen);
  const up = states.filter(([side]) => side !== DOWN), sides = [...new Set(up.map(([side]) => side))];
  const busiest = Math.max(1, ...frame.links.map(link => link[2]));
  for (const [from, to, count] of frame.links) {
    const width = 0.6 + (points.length > 32 ? 1 : 3) * Math.sqrt(count / busiest);
    if (!isShown(from, to)) continue;
    lines.push(shape("path", {class: "message", d: chord(from, to, 0.1), "stroke-width": width}));
  }
  states.forEach(([side, successor = -1, ...fingers], place) => {
    const colour = side > 0 ? `side${side % SIDE_COLOURS}` : "";
    dots[place].setAttribute("class", `node ${side === DOWN ? "dead" : "live"} ${colour}`);
    dots[place].classList.toggle("me", place === chosen);
    for (const finger of isShown(place) ? fingers.filter(finger => finger !== successor) : []) {
      lines.push(shape("path", {class: chosen === null ? "finger faint" : "finger", d: chord(place, finger, 0.3)}));
    }
    if (successor >= 0 && successor !== place) {
      const lane = sides.indexOf(side) % SIDE_COLOURS;
      lines.push(shape("path", {class: `successor ${colour}`, d: successorPath(states, place, successor, lane)}));
    }
  });
  byId("lines").replaceChildren(...lines);
  const split = sides.length > 1 ? `, in ${sides.length} groups` : "";
  byId("state").textContent = `${up.length} of ${states.length} up${split}`;
}

function listRelations(frame) {
  const table = byId("relations");
  table.replaceChildren();
  for (const [name, count] of frame.relations) {
    const row = table.insertRow(), width = `${100 * count / frame.relations[0][1]}%`;
    const bar = shape("svg", {class: "bar"}, shape("rect", {width}));
    for (const [className, content] of [["code name", name], ["fill", bar], ["n", count.toLocaleString("en")]]) {
      Object.assign(row.insertCell(), {className}).append(content);
    }
  }
  byId("sent").textContent = `${frame.messages.toLocaleString("en")} message${frame.messages === 1 ? "" : "s"}`;
}

function markEvents(time) {
  const past = events.filter(row => row.dataset.time <= time), log = byId("events").parentElement;
  events.forEach((row, place) => row.classList.toggle("future", place >= past.length));
  log.scrollTop = past.length ? past.at(-1).offsetTop - log.clientHeight / 2 : 0;
}

function show(number) {
  slider.value = number;
  const frame = frames[slider.value], states = [];
  for (const earlier of frames.slice(0, slider.valueAsNumber + 1)) Object.assign(states, earlier.changes);
  byId("now").textContent = `${frame.time} s`;
  drawRing(frame, states);
  listRelations(frame);
  markEvents(frame.time);
}

function pause() {
  clearInterval(timer);
  timer = null;
  button.textContent = "Play";
}

function play() {
  if (slider.value === slider.max) show(0);
  timer = setInterval(() => slider.value === slider.max ? pause() : show(slider.valueAsNumber + 1), FRAME_MS);
  button.textContent = "Pause";
}

function goTo(time) {
  pause();
  const number = frames.findIndex(frame => frame.time >= time);
  show(number < 0 ? frames.length - 1 : number);
}

// Shows the tree of one mark of the space-time diagram, and dims the marks that it does not rest on.
function explain(marks, place, {lines, causes}) {
  marks.forEach((mark, other) => {
    mark.classList.toggle("chosen", other === place);
    mark.classList.toggle("aside", other !== place && mark.hasAttribute("role") && !causes.includes(other));
  });
  const span = (className, textContent) => Object.assign(document.createElement("span"), {className, textContent});
  byId("tree").replaceChildren(...lines.flatMap(([stem, text, note]) => [
    span("quiet", stem), text, span("quiet", `  ${note}\n`),
  ]));
}

if (byId("trees")) {
  const marks = [...document.querySelectorAll(".mark")], trees = JSON.parse(byId("trees").textContent);
  marks.forEach((mark, place) => {
    if (!trees[place]) return;
    mark.onclick = () => explain(marks, place, trees[place]);
    mark.onkeydown = event => { if (event.key === "Enter") mark.onclick(); };
  });
  const broken = document.querySelector(".mark.broken");
  broken?.onclick();
  if (broken) document.querySelector(".diagram").scrollTop = 1e9;
}

button.onclick = () => timer ? pause() : play();
slider.oninput = () => goTo(frames[slider.value].time);
for (const row of events) row.onclick = () => goTo(Number(row.dataset.time));
dots.forEach((dot, place) => dot.onclick = () => {
  chosen = chosen === place ? null : place;
  show(slider.value);
});
onhashchange = () => goTo(parseFloat(location.hash.slice(1)));  // Without a time, it shows the end.
onhashchange();

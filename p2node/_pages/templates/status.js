// Swaps in the page that the server renders now, which keeps the reader's place.
const periodMs = 1000 * document.querySelector("main").dataset.refreshS;

async function refresh() {
  const lost = document.getElementById("lost");
  try {
    const response = await fetch(location.pathname, {signal: AbortSignal.timeout(10000)});
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) throw new Error(response.statusText);
    document.querySelector("main").replaceWith(page.querySelector("main"));
    document.title = page.title;
    lost.hidden = true;
  } catch {
    lost.hidden = false;
    document.title = "no answer · p2node";
  }
}

async function tick() {
  if (!document.hidden && getSelection().isCollapsed) await refresh();  // Somebody may be copying a statement.
  setTimeout(tick, periodMs);
}

setTimeout(tick, periodMs);

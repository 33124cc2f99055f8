// Sorting, opening a row, copying its command and saving a table. Without scripts every row is simply open.
"use strict";
document.documentElement.classList.add("scripted");

function keyOf(cell) {
  return "number" in cell.dataset ? Number(cell.dataset.number) : cell.dataset.text;
}

// Each method is a <tbody>, so its details move with it. Cells without a key stay last either way.
function sortBy(heading) {
  const table = heading.closest("table");
  const reverse = { ascending: "descending", descending: "ascending" };
  const direction = reverse[heading.getAttribute("aria-sort")] ?? heading.dataset.first ?? "ascending";
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction);
  const sign = direction === "ascending" ? 1 : -1;
  const bodies = [...table.tBodies].sort((first, second) => {
    const [a, b] = [first, second].map((body) => keyOf(body.rows[0].cells[heading.cellIndex]));
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return sign * (typeof a === "number" ? a - b : a.localeCompare(b, "en", { numeric: true }));
  });
  table.append(...bodies);
}

function toggle(body) {
  body.querySelector(".open").setAttribute("aria-expanded", body.classList.toggle("opened"));
}

async function copy(button) {
  const code = button.closest("section").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from pages served over plain HTTP.
    getSelection().selectAllChildren(code);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function openLinkedRow() {
  const body = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (body?.matches("tbody:not(.opened)")) {
    toggle(body);
    body.scrollIntoView();
  }
}

function markScrollable() {
  for (const region of document.querySelectorAll(".scroll, .pan")) {
    region.classList.toggle("scrollable", region.scrollWidth > region.clientWidth + 1);
  }
}

function embedContent(link) {
  link.download = decodeURIComponent(link.pathname.split("/").pop());
  link.href = URL.createObjectURL(new Blob([link.dataset.content], { type: "application/octet-stream" }));
}

addEventListener("DOMContentLoaded", openLinkedRow);
addEventListener("hashchange", openLinkedRow);
for (const type of ["load", "resize", "toggle"]) addEventListener(type, markScrollable, true);

document.addEventListener("click", ({ target }) => {
  if (target.matches("a[data-content]") && target.protocol === "file:") embedContent(target);
  if (target.matches(".sort")) sortBy(target.closest("th"));
  else if (target.matches(".copy")) copy(target);
  else if (target.matches(".open")) toggle(target.closest("tbody"));
  // Dragging across a row selects its numbers, and should not open it.
  else if (target.closest(".results > tbody > tr:first-child") && getSelection().isCollapsed) {
    toggle(target.closest("tbody"));
  }
});

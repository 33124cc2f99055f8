"""MkDocs hooks. The manual is published in the directory `manual` of the leaderboard, so its links to that change."""

import re

#: Stands for the site's root until the pages are rendered, since MkDocs rejects a relative link out of `docs`.
_SITE_URL = "https://leaderboard.invalid/"


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = markdown.replace("../leaderboard/leaderboard.md", f"{_SITE_URL}index.html")
    markdown = markdown.replace("../leaderboard/studies/", f"{_SITE_URL}figures/study-")
    # Other files of the repository are not published.
    return re.sub(r"\[([^\]]+)\]\(\.\./([^)]+)\)", r"\1 (`\2` in the repository)", markdown)


def on_post_page(output: str, **_: object) -> str:
    return output.replace(_SITE_URL, "../")


def on_post_template(output: str, **_: object) -> str:
    return on_post_page(output)

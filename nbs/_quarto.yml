project:
  type: website
  output-dir: _docs

filters: [links.lua]

format:
  html:
    theme:
      light: cosmo
      dark: darkly
    css: styles.css
    toc: true
    html-table-processing: none

website:
  title: fastlm
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Reference
        contents: [formats.md, performance.md, contributing.md]
      - section: Data
        contents: ["0*.ipynb", "1*.ipynb"]
      - section: Models
        contents: ["2*.ipynb", "3*.ipynb"]
      - section: Training
        contents: ["4*.ipynb", "5*.ipynb"]
      - section: On top
        contents: ["6*.ipynb"]

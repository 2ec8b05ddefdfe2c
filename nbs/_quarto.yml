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
    code-overflow: wrap
    html-table-processing: none

website:
  title: fastlm
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Reference
        contents: [formats.md, performance.md, contributing.md]
      - section: Data
        contents:
          - auto: "0?_*.ipynb"
          - auto: "1?_*.ipynb"
      - section: Models
        contents:
          - auto: "2?_*.ipynb"
          - auto: "3?_*.ipynb"
      - section: Training
        contents:
          - auto: "4?_*.ipynb"
          - auto: "5?_*.ipynb"
      - section: On top
        contents:
          - auto: "6?_*.ipynb"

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
    grid:
      body-width: 1100px
    code-overflow: wrap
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
      - section: Look-up
        contents: [reference.ipynb, symptoms.md, formats.md, models.md, performance.md, changelog.md, contributing.md]
      - section: The source
        contents:
          - section: runtime
            contents: runtime/*.ipynb
          - section: text
            contents: text/*.ipynb
          - section: tokens
            contents: tokens/*.ipynb
          - section: data
            contents: data/*.ipynb
          - section: models
            contents: models/*.ipynb
          - section: kernels
            contents: kernels/*.ipynb
          - section: grades
            contents: grades/*.ipynb
          - section: saving
            contents: saving/*.ipynb
          - section: lm
            contents: lm/*.ipynb
          - section: review
            contents: review/*.ipynb
          - section: objectives
            contents: objectives/*.ipynb
          - section: train
            contents: train/*.ipynb
          - section: cli
            contents: cli/*.ipynb
          - section: Compatibility
            contents: [blurr.ipynb, upgrades/*.ipynb]

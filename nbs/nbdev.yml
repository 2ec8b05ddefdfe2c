project:
  output-dir: _docs

website:
  title: "fastlm"
  site-url: "/"
  description: "Fine-tune Hugging Face causal language models with fastai"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown

site_name: funcgrad
use_directory_urls: false  # so that site/index.html can be opened as a file

theme:
  name: material
  font: false  # the pages fetch nothing
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Home: index.md
  - tour.md
  - from_jax.md
  - examples.md
  - Transforms: [derivatives.md, sparse_derivatives.md, vmap.md, python_loops.md, control_flow.md, jit.md, random.md, trees.md]
  - Your code: [numpy.md, linear_algebra.md, pandas.md, existing_code.md]
  - SciPy: [scipy.md, odes.md, solvers.md, sparse_matrices.md, distributions.md]
  - Your own rules: [primitives.md, custom_derivatives.md, testing.md]
  - Training: [nn.md, optim.md, files.md]
  - Other hardware: [distributed.md, gpu.md]
  - Look up: [refusals.md, errors.md, debugging.md, reference.md, coverage.md]
  - The project: [performance.md, architecture.md, contributing.md]
not_in_nav: /examples/
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks.py]
watch: [README.md, examples, funcgrad]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            separate_signature: false
            show_bases: false
            show_root_heading: true
            show_source: false

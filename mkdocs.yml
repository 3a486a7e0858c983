site_name: ruda
site_dir: build/site
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.tabs]
nav:
  - Home: index.md
  - For users:
      - users/install.md
      - users/check.md
      - users/pytorch.md
      - users/pytorch-libraries.md
      - users/numpy.md
      - users/tensors.md
      - users/operators.md
      - users/jit.md
      - users/kernels.md
      - users/tuning.md
      - users/interop.md
      - users/performance.md
  - For contributors:
      - contributors/architecture.md
      - contributors/operators.md
      - contributors/graphs.md
      - contributors/runtimes.md
      - contributors/testing.md
  - Reference:
      - reference/array.md
      - reference/dnn.md
      - reference/prim.md
      - reference/fft.md
      - reference/torch.md
      - reference/kernels.md
      - reference/dsl.md
      - reference/tune.md
      - reference/plan.md
      - reference/skeletons.md
      - reference/graph.md
      - reference/core.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
hooks: [tools/reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/reference.py]
            docstring_style: null
            filters: ["!^_", "^__(call|array_namespace_info)__$"]
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            show_symbol_type_toc: true

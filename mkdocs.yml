# The site, which Zensical builds. Run `make docs`.
site_name: anynpu
docs_dir: build/manual  # written by tools/site
site_dir: build/docs
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Start: [index.md, install.md, tutorial.md, CHANGELOG.md]
  - Guides: [ci.md, card.md, serving.md, decoding.md, deployment.md]
  - Reference:
      - supported.md
      - The device: [device.md, settings.md, distributed.md, profiler.md, transfer.md]
      - Around it: [machine.md, porting.md, strict.md, testing.md]
      - Operators:
          - operators.md
          - attention.md
          - sparse-attention.md
          - quantization.md
          - atb.md
          - other-operators.md
          - modules.md
      - Graphs and compilers:
          - graphs.md
          - super-kernel.md
          - resident-kernel.md
          - compile.md
          - shape-groups.md
          - torchair.md
          - packages.md
      - Your own kernels: [triton.md, extensions.md]
  - API:
      - api.md
      - api/anynpu.md
      - api/torch.npu.md
      - api/operators.md
      - api/torch_npu.md
      - api/torch_npu.contrib.md
      - api/torch_npu.distributed.md
      - api/torch_npu.optim.md
      - api/torch_npu.profiler.md
      - api/torch_npu.testing.md
      - api/torch_npu.utils.md
      - api/torchair.md
      - api/npugraph_ex.md
  - Evidence: [benchmarks.md, programs.md]
  - Contributing: [CONTRIBUTING.md, architecture.md, benchmark-method.md]

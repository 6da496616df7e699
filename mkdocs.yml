# Build the site with scripts/docs.
site_name: Perdure
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
not_in_nav: /repository/
hooks: [scripts/site_hooks.py]

theme:
  name: material
  font: false  # the default fonts come from another host
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, search.highlight]

markdown_extensions:
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the anchors that GitHub makes
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - {name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            separate_signature: true
            line_length: 80
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_options: {warnings: false}  # a docstring may describe only some parameters

nav:
  - Manual:
      - index.md
      - tutorial.md
      - concepts.md
      - agents.md
      - effects.md
      - workflows.md
      - production.md
  - How-to:
      - Build:
          - how-to/frameworks.md
          - how-to/langgraph.md
          - how-to/messages.md
          - how-to/governance.md
          - how-to/evaluation.md
          - how-to/notebooks.md
          - how-to/clouds.md
          - how-to/backends.md
      - Add capabilities:
          - how-to/capabilities.md
          - how-to/memory.md
          - how-to/knowledge.md
          - how-to/planning.md
          - how-to/files.md
          - how-to/chains.md
          - how-to/mcp.md
      - Serve:
          - how-to/fastapi.md
          - how-to/django.md
          - how-to/console.md
          - how-to/channels.md
          - how-to/ag-ui.md
          - how-to/serving-mcp.md
          - how-to/a2a.md
      - Operate:
          - how-to/production.md
          - how-to/deployment.md
          - how-to/runbook.md
          - how-to/finding.md
          - how-to/rewind.md
          - how-to/admission.md
          - how-to/observability.md
          - how-to/alerts.md
          - how-to/audit.md
          - how-to/secrets.md
          - how-to/encryption.md
  - Reference:
      - reference/agents.md
      - reference/effects.md
      - reference/workflows.md
      - reference/runtime.md
      - reference/models.md
      - reference/context.md
      - reference/serving.md
      - reference/settings.md
      - reference/command-line.md
      - reference/commands.md
      - reference/compatibility.md
  - API:
      - reference/api.md
      - reference/api/perdure.md
      - reference/api/perdure.testing.md
      - reference/api/perdure.capabilities.md
      - reference/api/perdure.serving.md
      - reference/api/perdure.kernel.md
      - reference/api/perdure.infrastructure.md
  - Internals:
      - internals/architecture.md
      - internals/guarantees.md
      - internals/performance.md

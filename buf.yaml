version: v2
modules:
  - path: api
lint:
  use: [STANDARD]
  except: [PACKAGE_DIRECTORY_MATCH]
breaking:
  use: [FILE]

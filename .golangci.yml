version: "2"

run:
  timeout: 20m
  allow-serial-runners: true
  build-tags: [real, soak, vm, ops]

linters:
  default: standard
  enable: [bodyclose, depguard, errorlint, misspell, nolintlint, unconvert]
  settings:
    # Imports point down the layout in docs/architecture.md. Tests may use the simulated engine.
    depguard:
      rules:
        daemon:
          files: ["${base-path}/daemon/**", "!$test"]
          deny:
            - {pkg: warmpath/benchmarks, desc: imports point down}
        l7:
          files: ["${base-path}/l7/**", "!$test"]
          deny:
            - {pkg: warmpath/benchmarks, desc: imports point down}
            - {pkg: warmpath/daemon, desc: imports point down}
        router:
          files: ["${base-path}/l7/router/**", "${base-path}/l7/dialect/**"]
          deny:
            - {pkg: warmpath/l7/edge, desc: the router has no sockets}
            - {pkg: warmpath/l7/upstream, desc: the router has no sockets}
            - {pkg: warmpath/l7/proxy, desc: the router has no sockets}
            - {pkg: warmpath/l7/stream, desc: the router has no sockets}
            - {pkg: warmpath/bpf, desc: the router has no sockets}
            - {pkg: warmpath/tokenpool, desc: the router needs no cgo}
            - {pkg: warmpath/l7/record, desc: nothing reads a record back}
        scheduler:
          files: ["${base-path}/scheduler/**", "!$test"]
          deny:
            - {pkg: warmpath/benchmarks, desc: imports point down}
            - {pkg: warmpath/daemon, desc: imports point down}
            - {pkg: warmpath/l7, desc: imports point down}
        tokenpool:
          files: ["${base-path}/tokenpool/**", "!$test"]
          deny:
            - {pkg: warmpath/benchmarks, desc: imports point down}
            - {pkg: warmpath/daemon, desc: imports point down}
            - {pkg: warmpath/l7, desc: imports point down}
            - {pkg: warmpath/scheduler, desc: imports point down}
        guards:
          files: ["${base-path}/guards/**", "!$test"]
          deny:
            - {pkg: warmpath/benchmarks, desc: imports point down}
            - {pkg: warmpath/daemon, desc: imports point down}
            - {pkg: warmpath/l7, desc: imports point down}
            - {pkg: warmpath/scheduler, desc: imports point down}
            - {pkg: warmpath/tokenpool, desc: imports point down}
        assets:
          files: ["${base-path}/assets/**", "!$test"]
          deny:
            - {pkg: warmpath/benchmarks, desc: imports point down}
            - {pkg: warmpath/daemon, desc: imports point down}
            - {pkg: warmpath/l7, desc: imports point down}
            - {pkg: warmpath/scheduler, desc: imports point down}
            - {pkg: warmpath/tokenpool, desc: imports point down}
            - {pkg: warmpath/guards, desc: imports point down}
        bpf:
          files: ["${base-path}/bpf/**", "!$test"]
          deny:
            - {pkg: warmpath/benchmarks, desc: imports point down}
            - {pkg: warmpath/daemon, desc: imports point down}
            - {pkg: warmpath/l7, desc: imports point down}
            - {pkg: warmpath/scheduler, desc: imports point down}
            - {pkg: warmpath/tokenpool, desc: imports point down}
            - {pkg: warmpath/guards, desc: imports point down}
            - {pkg: warmpath/assets, desc: imports point down}
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt]

// Package real tests warmpath against engines, clients and load tools that others wrote.
//
// The tests have the build tag real. `make test-real` installs those programs and runs them.
package real

// Package e2e holds black-box tests of the whole daemon: real sockets on both sides, and nothing
// asserted that a client, an engine or an operator could not see.
package e2e

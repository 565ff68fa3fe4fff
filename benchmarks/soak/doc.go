// Package soak runs the built daemon under faults and under overload, alone and with peers, and checks every answer.
// Its tests need the soak build tag; `make soak` runs them.
package soak

// Package native wraps the Rust library that encodes text and renders chat templates.
//
// Calls can't be cancelled. They may run concurrently, but the caller must let them all
// return before it closes a Tokenizer, a Fast or a Renderer.
package native

/*
#cgo LDFLAGS: -L${SRCDIR}/lib -ltokenizers -ldl -lm -lstdc++
#include <malloc.h>
#include "native.h"

static void trim_heap(void) {
#ifdef __GLIBC__
	malloc_trim(0);
#endif
}
*/
import "C"

import (
	_ "embed"
	"errors"
	"sync/atomic"
	"unsafe"
)

// LibraryDigest identifies the library's sources. Go's build cache doesn't look at libraries,
// so embedding it is what makes a changed library relink.
//
//go:embed lib/made-by-make-native
var LibraryDigest string

// The kinds of failure, for errors.Is. A message may quote the prompt: don't log it.
var (
	ErrBadRequest  = errors.New("bad request")
	ErrUnsupported = errors.New("unsupported request")
	ErrTemplate    = errors.New("chat template failed")
	ErrNoTemplate  = errors.New("no chat template")
	ErrTokenizer   = errors.New("tokenizer failed")
)

// handles counts open tokenizers, renderers, prompts and threads. Their constructors and Close write it.
var handles atomic.Int64

// OpenHandles returns how many tokenizers, renderers, prompts and threads hold native memory.
func OpenHandles() int { return int(handles.Load()) }

// closedTokenizers is written by the Close of a Tokenizer and of a Fast.
var closedTokenizers atomic.Int64

// ClosedTokenizers returns how many tokenizers and fast encoders have been freed so far.
func ClosedTokenizers() int { return int(closedTokenizers.Load()) }

// ReturnMemory gives freed native memory back to the system. Loading a tokenizer frees several
// times its size, which glibc would otherwise keep.
func ReturnMemory() { C.trim_heap() }

type failure struct {
	kind    error
	message string
}

func (f *failure) Error() string { return f.message }
func (f *failure) Unwrap() error { return f.kind }

// check returns the failure in a reply, and then frees the reply.
func check(reply *C.warmpath_reply) error {
	kind := ErrTokenizer
	switch reply.failure {
	case 0:
		return nil
	case C.WARMPATH_BAD_REQUEST:
		kind = ErrBadRequest
	case C.WARMPATH_UNSUPPORTED:
		kind = ErrUnsupported
	case C.WARMPATH_TEMPLATE:
		kind = ErrTemplate
	case C.WARMPATH_NO_TEMPLATE:
		kind = ErrNoTemplate
	}
	defer C.warmpath_free(*reply)
	return &failure{kind, string(replyText(reply))}
}

func replyText(reply *C.warmpath_reply) []byte {
	return unsafe.Slice((*byte)(reply.text.data), reply.text.len)
}

func replyIDs(reply *C.warmpath_reply) []uint32 {
	return unsafe.Slice((*uint32)(reply.ids.data), reply.ids.len)
}

func data(b []byte) *C.uint8_t { return (*C.uint8_t)(unsafe.SliceData(b)) }
func size(b []byte) C.size_t   { return C.size_t(len(b)) }

package dialect

import (
	"bytes"
	"math/rand/v2"
	"strconv"

	"warmpath/l7/openai"
)

// SGLang is SGLang's HTTP server.
const SGLang Make = "sglang"

var sglang = Dialect{}

// Bootstrap says where the two legs of a SGLang split meet.
type Bootstrap struct {
	// Host and Port are those of the prefill engine's bootstrap server.
	Host string
	Port int
	// PrefillRank and DecodeRank are data-parallel ranks in decimal, or empty.
	PrefillRank, DecodeRank string
	// Batch is the number of prompts if the body gives a list of them, and otherwise 0.
	Batch int
}

// Bodies returns the two legs' requests. They name a new room, or one for each prompt of a batch.
func (b Bootstrap) Bodies(body []byte) (prefill, decode []byte) {
	room := []openai.Edit{
		{Key: "bootstrap_host", Value: b.each(func() []byte { return openai.Quote(b.Host) })},
		{Key: "bootstrap_port", Value: b.each(func() []byte { return strconv.AppendInt(nil, int64(b.Port), 10) })},
		{Key: "bootstrap_room", Value: b.each(func() []byte { return strconv.AppendInt(nil, rand.Int64(), 10) })},
		// A prefill engine that isn't told its rank here insists on the room's number modulo its ranks.
		rankEdit("disagg_prefill_dp_rank", b.PrefillRank),
	}
	prefill = openai.Rewrite(body, append(room, rankEdit("routed_dp_rank", b.PrefillRank))...)
	decode = openai.Rewrite(body, append(room, rankEdit("routed_dp_rank", b.DecodeRank))...)
	return prefill, decode
}

// each returns one value, or a list with one for each prompt of a batch.
func (b Bootstrap) each(value func() []byte) []byte {
	if b.Batch == 0 {
		return value()
	}
	values := make([][]byte, b.Batch)
	for i := range values {
		values[i] = value()
	}
	return append(append([]byte("["), bytes.Join(values, []byte(","))...), ']')
}

// rankEdit sets a key to a rank, or removes it if there is none.
func rankEdit(key, rank string) openai.Edit {
	if rank == "" {
		return openai.Edit{Key: key}
	}
	return openai.Edit{Key: key, Value: []byte(rank)}
}

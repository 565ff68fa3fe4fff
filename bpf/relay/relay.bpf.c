//go:build ignore

// Sees every segment from an engine. It sends those made of whole events straight to the client
// while the proxy allows that, and passes all others up to the proxy.
//
// The kernel runs it under the engine socket's lock, so it never races with itself on one slot.

#include <stdbool.h>
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

// A redirect has no backpressure, so one loan may queue only this much kernel memory.
#define LOAN_BUDGET (256 * 1024)
#define SEGMENT_OVERHEAD 1024

// In a larger segment the proxy's cost per event is small anyway.
#define MAX_SEGMENT (16 * 1024)
#define MAX_CHUNKS 64
#define MAX_SIZE_DIGITS 4

// The most that bpf_skb_adjust_room removes in one call.
#define MAX_TRIM 4095
#define SCAN_BLOCK 64

// A loan's word holds this flag, the segments sent in bits 32 to 62, and their bytes below.
#define LENT (1ULL << 63)
#define ONE_SEGMENT (1ULL << 32)

// Eight bytes, the first in the top bits, that mark an event which the proxy wants to read.
volatile const __u64 marker = 0;

// The six bytes `error"`, which every API's error event has, in a key or in its type.
#define ERROR_MARKER 0x6572726f7222ULL

// Mirrored by `slot` in engine.go, which names each field's writer. Each fills a cache line.
struct slot {
	__u64 loan;
	__u64 loan_from;
	__u64 client;
	__u64 passed;
	__u64 relayed_at_ns;
	__u32 next_seq;
	__u32 started;
	__u64 broken;
	__u64 padding;
};

// Mirrored by `totals` in relay.go.
struct totals {
	__u64 relayed_bytes;
	__u64 trimmed_bytes;
};

// The loader sizes the next five maps. The hashes are keyed by socket cookie, which is never reused.
struct {
	__uint(type, BPF_MAP_TYPE_SOCKHASH);
	__uint(max_entries, 1);
	__type(key, __u64);
	__type(value, __u64);
} engines SEC(".maps"), clients SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1);
	__type(key, __u64);
	__type(value, __u32);
} slot_numbers SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct slot);
} slots SEC(".maps");

// The cookies of sockets on which a loan has just lapsed.
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} doorbell SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct totals);
} totals SEC(".maps");

// A walk is the state of a bpf_loop over one segment.
struct walk {
	struct __sk_buff *skb;
	__u64 offset;
	__u64 end;
	__u64 chunk_size; // of the last chunk passed
	__u64 window;     // the last eight bytes passed
};

static long trim_step(__u32 step __attribute__((unused)), struct walk *walk)
{
	__u64 size = walk->end - walk->offset;
	if (size > MAX_TRIM)
		size = MAX_TRIM;
	if (!size || bpf_skb_adjust_room(walk->skb, -(__s32)size, 0, 0))
		return 1;
	walk->offset += size;
	return 0;
}

// A retransmission may begin with bytes that were already delivered. A plain read skips them, but
// the kernel hands them to this program, and on to whoever gets the segment. trim_overlap removes
// them, and returns false if the stream can no longer be trusted.
//
// It finds the segment's sequence numbers in the control block, where TCP left them. That layout is
// no promise of the kernel's, so it is checked here on every segment, and by the self-test.
static __always_inline bool trim_overlap(struct __sk_buff *skb, struct slot *slot, struct totals *total)
{
	__u32 seq = skb->cb[0], end_seq = skb->cb[1], length = skb->len;
	if (end_seq - seq - length > 1) // a FIN takes one number
		return false;
	__u32 overlap = slot->started ? slot->next_seq - seq : 0;
	if (overlap > length) // a gap, too, wraps around to here
		return false;
	slot->started = 1;
	slot->next_seq = seq + length;
	if (!overlap)
		return true;

	struct walk walk = {.skb = skb, .end = overlap};
	bpf_loop(overlap / MAX_TRIM + 1, trim_step, &walk, 0);
	__sync_fetch_and_add(&total->trimmed_bytes, walk.offset);
	return walk.offset == overlap;
}

static __always_inline int hex_value(__u8 c)
{
	if (c >= '0' && c <= '9')
		return c - '0';
	c |= 0x20;
	return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

// Moves past one complete chunk in the plainest syntax, or stops the walk before anything else.
static long chunk_step(__u32 step __attribute__((unused)), struct walk *walk)
{
	__u8 line[MAX_SIZE_DIGITS + 2] = {}; // no longer than the shortest chunk
	if (bpf_skb_load_bytes(walk->skb, walk->offset, line, sizeof(line)))
		return 1;
	__u32 size = 0, line_length = 0;
#pragma unroll
	for (int i = 0; i < MAX_SIZE_DIGITS; i++) {
		int digit = hex_value(line[i]);
		if (digit < 0)
			return 1;
		size = size << 4 | digit;
		if (line[i + 1] == '\r' && line[i + 2] == '\n') {
			line_length = i + 3;
			break;
		}
	}
	if (!line_length || !size)
		return 1;
	// A comment is no sign of progress, and the proxy takes all that is relayed for one.
	if (bpf_skb_load_bytes(walk->skb, walk->offset + line_length, line, 1) || line[0] == ':')
		return 1;
	__u64 data_end = walk->offset + line_length + size;
	if (bpf_skb_load_bytes(walk->skb, data_end, line, 2) || line[0] != '\r' || line[1] != '\n')
		return 1;
	walk->offset = data_end + 2;
	walk->chunk_size = size;
	return walk->offset == walk->end;
}

// Moves past one block, or stops the walk before a block in which either marker ends.
static long marker_step(__u32 step __attribute__((unused)), struct walk *walk)
{
	__u8 block[SCAN_BLOCK] = {};
	__u64 size = walk->end - walk->offset;
	if (size > SCAN_BLOCK)
		size = SCAN_BLOCK;
	// Spelling the bounds this way keeps them visible to the verifiers of older kernels.
	__u64 last = size - 1;
	asm volatile("" : "+r"(last));
	if (bpf_skb_load_bytes(walk->skb, walk->offset, block, (last & (SCAN_BLOCK - 1)) + 1))
		return 1;
	__u64 window = walk->window, wanted = marker;
#pragma unroll
	for (int i = 0; i < SCAN_BLOCK; i++) {
		window = window << 8 | block[i];
		if (window == wanted || window << 16 == ERROR_MARKER << 16)
			return 1;
	}
	walk->window = window;
	walk->offset += size;
	return walk->offset == walk->end;
}

// Reports whether the segment is whole chunks, ends with an event's blank line, and lacks the
// markers. Taking only such segments means that the proxy always resumes between events.
static __always_inline bool holds_plain_events(struct __sk_buff *skb, __u32 length)
{
	struct walk walk = {.skb = skb, .end = length};
	bpf_loop(MAX_CHUNKS, chunk_step, &walk, 0);
	if (walk.offset != length)
		return false;

	// The last three bytes of data. A one-byte chunk's size line must not pass for a blank line.
	__u8 tail[3] = {};
	if (walk.chunk_size < sizeof(tail) || bpf_skb_load_bytes(skb, length - 5, tail, sizeof(tail)))
		return false;
	if (tail[2] != '\n' || !(tail[1] == '\n' || (tail[1] == '\r' && tail[0] == '\n')))
		return false;

	if (!marker)
		return true;
	walk.offset = 0;
	bpf_loop(MAX_SEGMENT / SCAN_BLOCK, marker_step, &walk, 0);
	return walk.offset == length;
}

// Charges the segment to the loan, if there is one and it covers the segment.
static __always_inline bool charge_loan(struct __sk_buff *skb, struct slot *slot, __u32 length)
{
	// Unlike a plain load, this orders the reads of what the proxy stored before it lent.
	__u64 loan = __sync_fetch_and_or(&slot->loan, 0);
	// A segment passed up since the loan's start has to reach the client first.
	if (!(loan & LENT) || slot->loan_from != slot->passed)
		return false;
	__u64 charged = loan + ONE_SEGMENT + length;
	__u64 memory = (__u32)charged + ((charged & ~LENT) >> 32) * SEGMENT_OVERHEAD;
	if (!length || length > MAX_SEGMENT || memory > LOAN_BUDGET || !holds_plain_events(skb, length))
		return false;
	slot->relayed_at_ns = bpf_ktime_get_ns();
	// The proxy ends a loan by swapping the word, so it learns of exactly the segments charged.
	return __sync_val_compare_and_swap(&slot->loan, loan, charged) == loan;
}

// Leaves the segment to the proxy, and wakes it if this is the first since it lent the stream.
static __always_inline int pass_up(struct slot *slot, __u64 cookie, __u32 length)
{
	// The proxy lends and then looks at the count. Here it is the other way round, so one notices.
	__u64 before = __sync_fetch_and_add(&slot->passed, length);
	if (__sync_fetch_and_or(&slot->loan, 0) & LENT && slot->loan_from == before)
		bpf_ringbuf_output(&doorbell, &cookie, sizeof(cookie), 0);
	return SK_PASS;
}

SEC("sk_skb/stream_verdict")
int relay(struct __sk_buff *skb)
{
	__u32 zero = 0;
	__u64 cookie = bpf_get_socket_cookie(skb);
	__u32 *number = bpf_map_lookup_elem(&slot_numbers, &cookie);
	if (!number)
		return SK_PASS;
	struct slot *slot = bpf_map_lookup_elem(&slots, number);
	struct totals *total = bpf_map_lookup_elem(&totals, &zero);
	if (!slot || !total)
		return SK_PASS;

	bool closing = skb->cb[1] - skb->cb[0] != skb->len;
	if (slot->broken || !trim_overlap(skb, slot, total)) {
		slot->broken = 1;
		return pass_up(slot, cookie, skb->len); // the proxy checks the flag before it uses what it read
	}

	__u32 length = skb->len;
	if (!closing && charge_loan(skb, slot, length)) {
		__u64 client = slot->client;
		if (bpf_sk_redirect_hash(skb, &clients, &client, 0) == SK_PASS) {
			__sync_fetch_and_add(&total->relayed_bytes, length);
			return SK_PASS;
		}
		// The client is gone. The proxy finds that out when it waits for the charged bytes.
	}
	return pass_up(slot, cookie, length);
}

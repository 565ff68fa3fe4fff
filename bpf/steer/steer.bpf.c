//go:build ignore

// Gives each new connection, and each one orphaned by a closed listener, to the worker with the fewest
// open streams, and among those to the one with the fewest connections.

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

// A new connection is taken for a stream until its first request shows whether it is one. That may
// never come, so all such reservations are dropped this often.
#define RESERVATION_NS (250 * 1000 * 1000)

// A worker holds fewer connections than this, so they only break ties.
#define STREAM_WEIGHT (1ULL << 24)

// The loader sets this, and sizes the maps to match.
volatile const __u32 worker_count = 1;

// Mirrored by `load` in program.go. Each fills a cache line.
struct load {
	__u64 open;
	__u64 streams;
	__u64 reserved;
	__u64 steered;
	__u64 migrated;
	__u64 padding[3];
};

struct {
	__uint(type, BPF_MAP_TYPE_SOCKMAP);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u64);
} listeners SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct load);
} loads SEC(".maps");

static __u64 reservations_expire_ns;

static long drop_reservations(__u32 worker, void *unused __attribute__((unused)))
{
	struct load *load = bpf_map_lookup_elem(&loads, &worker);
	if (load)
		load->reserved = 0;
	return 0;
}

struct search {
	struct sk_reuseport_md *ctx;
	__u64 least;
	__u64 best;
};

static long consider(__u32 step, struct search *search)
{
	// Starting from the flow's hash spreads ties.
	__u32 worker = ((search->ctx->hash >> 1) + step) % worker_count;
	struct load *load = bpf_map_lookup_elem(&loads, &worker);
	if (!load)
		return 1;
	__u64 weight = (load->streams + load->reserved) * STREAM_WEIGHT + load->open;
	// The last successful selection stands. It fails for a listener that has closed.
	if (weight < search->least && !bpf_sk_select_reuseport(search->ctx, &listeners, &worker, 0)) {
		search->least = weight;
		search->best = worker;
	}
	return 0;
}

// Without CAP_PERFMON the verifier also follows mispredicted branches. Linux 6.1 then gives up on
// ordinary loops, hence bpf_loop, and refuses a choice between two fields of one map value.
SEC("sk_reuseport/migrate")
int steer(struct sk_reuseport_md *ctx)
{
	__u64 now = bpf_ktime_get_ns();
	if (now >= reservations_expire_ns) {
		reservations_expire_ns = now + RESERVATION_NS;
		bpf_loop(worker_count, drop_reservations, NULL, 0);
	}

	struct search search = {.ctx = ctx, .least = ~0ULL, .best = worker_count};
	bpf_loop(worker_count, consider, &search, 0);
	__u32 worker = search.best;
	struct load *best = bpf_map_lookup_elem(&loads, &worker);
	if (best) {
		__u64 migrating = ctx->migrating_sk != NULL;
		__sync_fetch_and_add(&best->reserved, 1);
		__sync_fetch_and_add(&best->migrated, migrating);
		__sync_fetch_and_add(&best->steered, 1 - migrating);
	}
	// With nothing selected, the kernel picks by hash: the program never refuses a connection.
	return SK_PASS;
}

//go:build ignore

// Gives each new connection, and each one orphaned by a closed listener, to the least loaded worker.

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

// A handshake that is abandoned never reaches accept(2), so nothing would return its reservation.
// Reservations only have to bridge the time to accept(2), and all are dropped this often.
#define RESERVATION_NS (250 * 1000 * 1000)

// The loader sets this, and sizes the maps to match.
volatile const __u32 worker_count = 1;

// Mirrored by `load` in program.go. Each fills a cache line.
struct load {
	__u64 open;
	__u64 reserved;
	__u64 steered;
	__u64 migrated;
	__u64 padding[4];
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

static __always_inline void expire_reservations(void)
{
	__u64 now = bpf_ktime_get_ns();
	if (now < reservations_expire_ns)
		return;
	reservations_expire_ns = now + RESERVATION_NS;
	for (__u32 i = 0; i < worker_count; i++) {
		__u32 worker = i;
		struct load *load = bpf_map_lookup_elem(&loads, &worker);
		if (load)
			load->reserved = 0;
	}
}

SEC("sk_reuseport/migrate")
int steer(struct sk_reuseport_md *ctx)
{
	expire_reservations();

	struct load *best = NULL;
	__u64 least = ~0ULL;
	for (__u32 i = 0; i < worker_count; i++) {
		// Starting from the flow's hash spreads ties.
		__u32 worker = ((ctx->hash >> 1) + i) % worker_count;
		struct load *load = bpf_map_lookup_elem(&loads, &worker);
		if (!load)
			break;
		__u64 connections = load->open + load->reserved;
		// The last successful selection stands. It fails for a listener that has closed.
		if (connections < least && !bpf_sk_select_reuseport(ctx, &listeners, &worker, 0)) {
			least = connections;
			best = load;
		}
	}
	if (best) {
		__sync_fetch_and_add(&best->reserved, 1);
		if (ctx->migrating_sk)
			__sync_fetch_and_add(&best->migrated, 1);
		else
			__sync_fetch_and_add(&best->steered, 1);
	}
	// With nothing selected, the kernel picks by hash: the program never refuses a connection.
	return SK_PASS;
}

; The thread pool. A caller of @fork_jobs gathers a team of the workers that no other caller holds, and works too.
;
; Each member starts on its own contiguous share of the jobs, the same from call to call, so that its data stays in
; its cache. It then takes over what is left of the others' shares, from their far end. A worker is only invited: if
; it is asleep or descheduled, the others do its share and the caller withdraws the invitation without waiting.
;
; No word is written by every thread, and sleepers are woken as a tree, so the cost grows slowly with the cores.
;
; A worker's state:  0 idle --caller--> 1 invited --worker--> 2 working --worker--> 0 idle
;                    1 invited --caller--> 0 idle          0 idle --@tw_stop_pool--> 3 leaving

; Jobs are dealt in units, at most 32 for each member. A share is a range of units, packed as end << 32 | begin.
%mailbox = type { i64, i32, i32, ptr, i64, [96 x i8] }  ; share, state, asleep, team, rank
%worker = type { i32, i32, i64, [112 x i8], %mailbox, [8 x i64], [8 x i64] }  ; claimed, started, thread; mutex, condition
%team = type { ptr, ptr, i64, i64, i64, ptr }  ; task, closure, jobs, units, size, the members' mailboxes

@workers = internal global [1024 x %worker] zeroinitializer, align 128
@thread_limit = internal global i64 1  ; the caller and the first `thread_limit - 1` workers
@programs_running = internal global i64 0, align 128  ; while any is, its next kernel is near and workers stay awake

define void @tw_limit_threads(i64 %threads) {
  %some = call i64 @llvm.smax.i64(i64 %threads, i64 1)
  %limit = call i64 @llvm.smin.i64(i64 %some, i64 1024)
  store atomic i64 %limit, ptr @thread_limit monotonic, align 8
  ret void
}

; ---- The caller's side

define internal void @fork_jobs(ptr %context, ptr %task, ptr %closure, i64 %jobs) {
entry:
  %own = alloca %mailbox, align 128
  %team = alloca %team, align 64
  %threads.at = getelementptr %context, ptr %context, i64 0, i32 2
  %threads = load i64, ptr %threads.at
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %jobs)
  %any = icmp sgt i64 %jobs, 0
  br i1 %any, label %gather, label %done
gather:
  %members = alloca ptr, i64 %wanted
  store ptr %own, ptr %members
  store atomic i64 0, ptr %own monotonic, align 8  ; an empty share: the first to be invited may look before it is dealt
  %size = call i64 @gather(ptr %members, i64 %wanted)
  %alone = icmp eq i64 %size, 1
  br i1 %alone, label %serial, label %parallel
serial:
  call void %task(ptr %closure, i64 0, i64 %jobs, i64 0)
  br label %done
parallel:
  %most = mul i64 %size, 32
  %units = call i64 @llvm.smin.i64(i64 %jobs, i64 %most)
  %t0 = insertvalue %team poison, ptr %task, 0
  %t1 = insertvalue %team %t0, ptr %closure, 1
  %t2 = insertvalue %team %t1, i64 %jobs, 2
  %t3 = insertvalue %team %t2, i64 %units, 3
  %t4 = insertvalue %team %t3, i64 %size, 4
  %t5 = insertvalue %team %t4, ptr %members, 5
  store %team %t5, ptr %team
  call void @invite(ptr %team, ptr %members, i64 %size, i64 %units)
  call void @take_part(ptr %team, i64 0)
  call void @disband(ptr %members, i64 %size)
  br label %done
done:
  ret void
}

; Claims free workers until the team has `wanted` members or none is left, and gives the team's size.
define internal i64 @gather(ptr %members, i64 %wanted) {
entry:
  %limit = load atomic i64, ptr @thread_limit monotonic, align 8
  br label %test
test:
  %index = phi i64 [ 0, %entry ], [ %index.next, %try ], [ %index.next, %enlist ]
  %size = phi i64 [ 1, %entry ], [ %size, %try ], [ %size.next, %enlist ]
  %index.next = add i64 %index, 1
  %left = icmp slt i64 %index.next, %limit
  %short = icmp slt i64 %size, %wanted
  %more = and i1 %left, %short
  br i1 %more, label %try, label %done
try:
  %worker = getelementptr %worker, ptr @workers, i64 %index
  %won = call i1 @try_claim(ptr %worker)
  br i1 %won, label %claimed, label %test
claimed:
  %running = call i1 @ensure_started(ptr %worker)
  br i1 %running, label %enlist, label %refused
enlist:
  %mailbox = getelementptr %worker, ptr %worker, i64 0, i32 4
  %member.at = getelementptr ptr, ptr %members, i64 %size
  store ptr %mailbox, ptr %member.at
  %size.next = add i64 %size, 1
  br label %test
refused:  ; the system gives no more threads, so do with fewer
  call void @unclaim(ptr %worker)
  br label %done
done:
  ret i64 %size
}

define internal ptr @worker_of(ptr %mailbox) {
  %worker = getelementptr i8, ptr %mailbox, i64 -128
  ret ptr %worker
}

; Deals the shares, last rank first: a member that accepts then finds those it must wake already invited.
define internal void @invite(ptr %team, ptr %members, i64 %size, i64 %units) {
entry:
  br label %deal
deal:
  %above = phi i64 [ %size, %entry ], [ %rank, %post ]
  %end = phi i64 [ %units, %entry ], [ %begin, %post ]
  %rank = sub i64 %above, 1
  %scaled = mul i64 %rank, %units
  %begin = udiv i64 %scaled, %size
  %high = shl i64 %end, 32
  %share = or i64 %high, %begin
  %member.at = getelementptr ptr, ptr %members, i64 %rank
  %mailbox = load ptr, ptr %member.at
  store atomic i64 %share, ptr %mailbox monotonic, align 8
  %caller = icmp eq i64 %rank, 0
  br i1 %caller, label %done, label %post
post:
  %state.at = getelementptr %mailbox, ptr %mailbox, i64 0, i32 1
  %team.at = getelementptr %mailbox, ptr %mailbox, i64 0, i32 3
  %rank.at = getelementptr %mailbox, ptr %mailbox, i64 0, i32 4
  store ptr %team, ptr %team.at
  store i64 %rank, ptr %rank.at
  store atomic i32 1, ptr %state.at release, align 4
  br label %deal
done:
  ret void
}

; Waits for those who accepted. Nobody is released before all have left, as they still read each other's shares.
define internal void @disband(ptr %members, i64 %size) {
entry:
  br label %member
member:
  %rank = phi i64 [ 1, %entry ], [ %rank.next, %left ]
  %member.at = getelementptr ptr, ptr %members, i64 %rank
  %mailbox = load ptr, ptr %member.at
  %state.at = getelementptr %mailbox, ptr %mailbox, i64 0, i32 1
  br label %look
look:
  %turn = phi i64 [ 0, %member ], [ %turn, %withdraw ], [ %turn.next, %wait ]
  %state = load atomic i32, ptr %state.at acquire, align 4
  switch i32 %state, label %wait [ i32 0, label %left  i32 1, label %withdraw ]
withdraw:
  cmpxchg ptr %state.at, i32 1, i32 0 monotonic monotonic
  br label %look
wait:
  call i1 @back_off(i64 %turn)
  %turn.next = add i64 %turn, 1
  br label %look
left:
  %rank.next = add i64 %rank, 1
  %more = icmp ult i64 %rank.next, %size
  br i1 %more, label %member, label %release
release:
  %index = phi i64 [ 1, %left ], [ %index.next, %release ]
  %held.at = getelementptr ptr, ptr %members, i64 %index
  %held = load ptr, ptr %held.at
  %worker = call ptr @worker_of(ptr %held)
  call void @unclaim(ptr %worker)
  %index.next = add i64 %index, 1
  %others = icmp ult i64 %index.next, %size
  br i1 %others, label %release, label %done
done:
  ret void
}

; ---- What every member does

; Wakes ranks 4r + 1 to 4r + 4, then empties its own share and after it everyone else's.
define internal void @take_part(ptr %team, i64 %rank) {
entry:
  %size.at = getelementptr %team, ptr %team, i64 0, i32 4
  %members.at = getelementptr %team, ptr %team, i64 0, i32 5
  %size = load i64, ptr %size.at
  %members = load ptr, ptr %members.at
  %fourfold = mul i64 %rank, 4
  %first = add i64 %fourfold, 1
  %fifth = add i64 %fourfold, 5
  %stop = call i64 @llvm.smin.i64(i64 %fifth, i64 %size)
  fence seq_cst  ; pairs with @sleep_until_woken: it sees its invitation, or we see that it sleeps
  br label %children
children:
  %child = phi i64 [ %first, %entry ], [ %child.next, %wake ]
  %more = icmp slt i64 %child, %stop
  br i1 %more, label %wake, label %work
wake:
  %child.at = getelementptr ptr, ptr %members, i64 %child
  %sleeper = load ptr, ptr %child.at
  call void @wake(ptr %sleeper)
  %child.next = add i64 %child, 1
  br label %children
work:
  %owner = phi i64 [ %rank, %children ], [ %owner.next, %work ]
  %share.at = getelementptr ptr, ptr %members, i64 %owner
  %share = load ptr, ptr %share.at
  %own = icmp eq i64 %owner, %rank
  call void @empty_share(ptr %team, ptr %share, i1 %own, i64 %rank)
  %following = add i64 %owner, 1
  %wraps = icmp eq i64 %following, %size
  %owner.next = select i1 %wraps, i64 0, i64 %following
  %round = icmp eq i64 %owner.next, %rank
  br i1 %round, label %done, label %work
done:
  ret void
}

; Takes a quarter of what remains at a time: the owner from the front, anyone else from the back.
define internal void @empty_share(ptr %team, ptr %share.at, i1 %own, i64 %rank) {
entry:
  br label %look
look:
  %share = load atomic i64, ptr %share.at monotonic, align 8
  %begin = and i64 %share, 4294967295
  %end = lshr i64 %share, 32
  %remaining = sub i64 %end, %begin
  %empty = icmp eq i64 %remaining, 0
  br i1 %empty, label %done, label %take
take:
  %padded = add i64 %remaining, 3
  %count = lshr i64 %padded, 2
  %count.high = shl i64 %count, 32
  %without.front = add i64 %share, %count
  %without.back = sub i64 %share, %count.high
  %rest = select i1 %own, i64 %without.front, i64 %without.back
  %swap = cmpxchg ptr %share.at, i64 %share, i64 %rest monotonic monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i64 %end, %count
  %from = select i1 %own, i64 %begin, i64 %back
  %to = add i64 %from, %count
  %fields = load %team, ptr %team
  %task = extractvalue %team %fields, 0
  %closure = extractvalue %team %fields, 1
  %jobs = extractvalue %team %fields, 2
  %units = extractvalue %team %fields, 3
  %from.scaled = mul i64 %from, %jobs
  %to.scaled = mul i64 %to, %jobs
  %first = udiv i64 %from.scaled, %units
  %stop = udiv i64 %to.scaled, %units
  call void %task(ptr %closure, i64 %first, i64 %stop, i64 %rank)
  br label %look
done:
  ret void
}

; ---- The worker's side

; Spins for half a millisecond after its last work, which covers the gap between calls in a row, and then sleeps.
define internal ptr @serve(ptr %worker) {
entry:
  %state.at = getelementptr %worker, ptr %worker, i64 0, i32 4, i32 1
  %team.at = getelementptr %worker, ptr %worker, i64 0, i32 4, i32 3
  %rank.at = getelementptr %worker, ptr %worker, i64 0, i32 4, i32 4
  br label %idle
idle:
  %since = call i64 @nanoseconds()
  br label %look
look:
  %turn = phi i64 [ 0, %idle ], [ %turn.next, %wait ], [ %turn.next, %tired ]
  %state = load atomic i32, ptr %state.at monotonic, align 4
  switch i32 %state, label %wait [ i32 1, label %accept  i32 3, label %leave ]
wait:
  %turn.next = add i64 %turn, 1
  %yielded = call i1 @back_off(i64 %turn)
  br i1 %yielded, label %tired, label %look
tired:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %long = icmp sgt i64 %waited, 500000
  %programs = load atomic i64, ptr @programs_running monotonic, align 8
  %free = icmp eq i64 %programs, 0
  %due = and i1 %long, %free
  br i1 %due, label %sleep, label %look
sleep:
  call void @sleep_until_woken(ptr %worker)
  br label %idle
accept:
  %swap = cmpxchg ptr %state.at, i32 1, i32 2 acquire monotonic
  %won = extractvalue { i32, i1 } %swap, 1
  br i1 %won, label %work, label %idle
work:
  %team = load ptr, ptr %team.at
  %rank = load i64, ptr %rank.at
  call void @take_part(ptr %team, i64 %rank)
  store atomic i32 0, ptr %state.at release, align 4
  br label %idle
leave:
  ret ptr null
}

; Returns on any wake-up, even if the invitation is gone by then: the next is likely to follow at once.
define internal void @sleep_until_woken(ptr %worker) {
  %state.at = getelementptr %worker, ptr %worker, i64 0, i32 4, i32 1
  %asleep.at = getelementptr %worker, ptr %worker, i64 0, i32 4, i32 2
  %mutex = getelementptr %worker, ptr %worker, i64 0, i32 5
  %condition = getelementptr %worker, ptr %worker, i64 0, i32 6
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 1, ptr %asleep.at seq_cst, align 4
  %state = load atomic i32, ptr %state.at seq_cst, align 4
  %idle = icmp eq i32 %state, 0
  br i1 %idle, label %wait, label %done
wait:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %done
done:
  store atomic i32 0, ptr %asleep.at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

define internal void @wake(ptr %mailbox) {
  %asleep.at = getelementptr %mailbox, ptr %mailbox, i64 0, i32 2
  %asleep = load atomic i32, ptr %asleep.at seq_cst, align 4
  %awake = icmp eq i32 %asleep, 0
  br i1 %awake, label %done, label %signal
signal:
  %worker = call ptr @worker_of(ptr %mailbox)
  %mutex = getelementptr %worker, ptr %worker, i64 0, i32 5
  %condition = getelementptr %worker, ptr %worker, i64 0, i32 6
  call i32 @pthread_mutex_lock(ptr %mutex)  ; once we have it, the worker is waiting or has changed its mind
  store atomic i32 0, ptr %asleep.at monotonic, align 4  ; so that the next call does not pay for this again
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done
done:
  ret void
}

; ---- Starting and stopping

; Whoever holds the claim starts the thread, with every signal blocked, for signals belong to the host's threads.
define internal i1 @ensure_started(ptr %worker) {
entry:
  %all = alloca [16 x i64]
  %saved = alloca [16 x i64]
  %started.at = getelementptr %worker, ptr %worker, i64 0, i32 1
  %started = load i32, ptr %started.at
  %new = icmp eq i32 %started, 0
  br i1 %new, label %start, label %running
running:
  ret i1 true
start:
  %thread.at = getelementptr %worker, ptr %worker, i64 0, i32 2
  %mailbox = getelementptr %worker, ptr %worker, i64 0, i32 4
  %mutex = getelementptr %worker, ptr %worker, i64 0, i32 5
  %condition = getelementptr %worker, ptr %worker, i64 0, i32 6
  call void @llvm.memset.p0.i64(ptr %mailbox, i8 0, i64 16, i1 false)
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %set = load i32, ptr @set_signal_mask
  call i32 @sigfillset(ptr %all)
  call i32 @pthread_sigmask(i32 %set, ptr %all, ptr %saved)
  %error = call i32 @pthread_create(ptr %thread.at, ptr null, ptr @serve, ptr %worker)
  call i32 @pthread_sigmask(i32 %set, ptr %saved, ptr null)
  %created = icmp eq i32 %error, 0
  %flag = zext i1 %created to i32
  store i32 %flag, ptr %started.at
  ret i1 %created
}

; Ends every worker, after the work it has in hand. A later call starts workers anew.
define void @tw_stop_pool() {
entry:
  br label %next
next:
  %index = phi i64 [ 0, %entry ], [ %index.next, %step ]
  %worker = getelementptr %worker, ptr @workers, i64 %index
  br label %claim
claim:
  %turn = phi i64 [ 0, %next ], [ %turn.next, %busy ]
  %won = call i1 @try_claim(ptr %worker)
  br i1 %won, label %claimed, label %busy
busy:
  call i1 @back_off(i64 %turn)
  %turn.next = add i64 %turn, 1
  br label %claim
claimed:
  %started.at = getelementptr %worker, ptr %worker, i64 0, i32 1
  %started = load i32, ptr %started.at
  %absent = icmp eq i32 %started, 0
  br i1 %absent, label %step, label %end
end:
  %thread.at = getelementptr %worker, ptr %worker, i64 0, i32 2
  %mailbox = getelementptr %worker, ptr %worker, i64 0, i32 4
  %state.at = getelementptr %mailbox, ptr %mailbox, i64 0, i32 1
  store atomic i32 3, ptr %state.at seq_cst, align 4
  call void @wake(ptr %mailbox)
  %thread = load i64, ptr %thread.at
  call i32 @pthread_join(i64 %thread, ptr null)
  store i32 0, ptr %started.at
  br label %step
step:
  call void @unclaim(ptr %worker)
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, 1024
  br i1 %more, label %next, label %done
done:
  ret void
}

; For the child of a fork, which inherits the workers' records but not their threads.
define void @tw_forget_pool() {
entry:
  store i64 0, ptr @programs_running
  br label %next
next:
  %index = phi i64 [ 0, %entry ], [ %index.next, %step ]
  %worker = getelementptr %worker, ptr @workers, i64 %index
  %flags = load i64, ptr %worker  ; claimed and started
  %unused = icmp eq i64 %flags, 0
  br i1 %unused, label %step, label %clear  ; writing would copy pages that were never used
clear:
  store i64 0, ptr %worker
  br label %step
step:
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, 1024
  br i1 %more, label %next, label %done
done:
  ret void
}

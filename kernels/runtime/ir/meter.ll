; Counts a kernel's calls by their sizes, without a lock. meter.py makes the tables and reads them.

%meter = type { ptr, ptr, i64, i64 }  ; @tw_count or null, the table, the number of sizes, the number of rows in a half
%row = type { i64, i64, i64, i64, [0 x i64] }  ; a hash of the sizes or 0, calls, timed calls, their nanoseconds, sizes

; Reading the clock twice would take as long as a small kernel. So short ones are timed once in 16 calls.
define i32 @tw_count(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr %meter) {
  %tally = call ptr @tally_for(ptr %meter, ptr %sizes)
  %calls.at = getelementptr %row, ptr %tally, i64 0, i32 1
  %timed.at = getelementptr %row, ptr %tally, i64 0, i32 2
  %total.at = getelementptr %row, ptr %tally, i64 0, i32 3
  %earlier = atomicrmw add ptr %calls.at, i64 1 monotonic
  %timed = load atomic i64, ptr %timed.at monotonic, align 8
  %total = load atomic i64, ptr %total.at monotonic, align 8
  %phase = and i64 %earlier, 15
  %due = icmp eq i64 %phase, 0
  %threshold = mul i64 %timed, 50000
  %long = icmp ugt i64 %total, %threshold
  %worth = or i1 %due, %long
  br i1 %worth, label %time, label %run
run:
  %status = call i32 @invoke(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr @reserve)
  ret i32 %status
time:
  %began = call i64 @nanoseconds()
  %timed.status = call i32 @invoke(ptr %entry, i64 %threads, ptr %buffers, ptr %sizes, ptr @reserve)
  %ended = call i64 @nanoseconds()
  %elapsed = sub i64 %ended, %began
  atomicrmw add ptr %total.at, i64 %elapsed monotonic
  atomicrmw add ptr %timed.at, i64 1 release
  ret i32 %timed.status
}

; The table's first half holds exact sizes. Once that is crowded, near sizes share a row of the second, under the first
; of them that came; and in the end any do, so that no call goes uncounted.
define internal ptr @tally_for(ptr %meter, ptr %sizes) {
entry:
  %fields = load %meter, ptr %meter
  %table = extractvalue %meter %fields, 1
  %count = extractvalue %meter %fields, 2
  %half = extractvalue %meter %fields, 3
  %width = add i64 %count, 4
  %mask = sub i64 %half, 1
  %fixed = icmp eq i64 %count, 0
  br i1 %fixed, label %only, label %exact
only:
  ret ptr %table
exact:
  %exact.hash = call i64 @hash_sizes(ptr %sizes, i64 %count, i64 64)
  br label %probe
coarse:
  %coarse.hash = call i64 @hash_sizes(ptr %sizes, i64 %count, i64 3)
  br label %probe
probe:
  %hash = phi i64 [ %exact.hash, %exact ], [ %coarse.hash, %coarse ], [ %hash, %taken ]
  %first = phi i64 [ 0, %exact ], [ %half, %coarse ], [ %first, %taken ]
  %step = phi i64 [ 0, %exact ], [ 0, %coarse ], [ %step.next, %taken ]
  %home = lshr i64 %hash, 40
  %moved = add i64 %home, %step
  %within = and i64 %moved, %mask
  %place = add i64 %first, %within
  %offset = mul i64 %place, %width
  %tally = getelementptr i64, ptr %table, i64 %offset
  %held = load atomic i64, ptr %tally monotonic, align 8
  %empty = icmp eq i64 %held, 0
  br i1 %empty, label %claim, label %compare
claim:
  %swap = cmpxchg ptr %tally, i64 0, i64 %hash monotonic monotonic
  %other = extractvalue { i64, i1 } %swap, 0
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %fill, label %compare
fill:
  %sizes.at = getelementptr %row, ptr %tally, i64 0, i32 4
  %bytes = mul i64 %count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %sizes.at, ptr %sizes, i64 %bytes, i1 false)
  br label %found
compare:
  %owner = phi i64 [ %held, %probe ], [ %other, %claim ]
  %ours = icmp eq i64 %owner, %hash
  br i1 %ours, label %found, label %taken
taken:
  %step.next = add i64 %step, 1
  %more = icmp ult i64 %step.next, 6
  br i1 %more, label %probe, label %crowded
crowded:
  %was.exact = icmp eq i64 %first, 0
  br i1 %was.exact, label %coarse, label %found
found:
  ret ptr %tally
}

declare i64 @llvm.ctlz.i64(i64, i1)

; Of each size's leading `bits` bits. It is never 0.
define internal i64 @hash_sizes(ptr %sizes, i64 %count, i64 %bits) {
entry:
  br label %next
next:
  %index = phi i64 [ 0, %entry ], [ %index.next, %next ]
  %hash = phi i64 [ 0, %entry ], [ %hash.next, %next ]
  %size.at = getelementptr i64, ptr %sizes, i64 %index
  %size = load i64, ptr %size.at
  %zeros = call i64 @llvm.ctlz.i64(i64 %size, i1 false)
  %kept = add i64 %zeros, %bits
  %rest = sub i64 64, %kept
  %dropped = call i64 @llvm.smax.i64(i64 %rest, i64 0)
  %leading = lshr i64 %size, %dropped
  %rounded = shl i64 %leading, %dropped
  %mixed = xor i64 %hash, %rounded
  %hash.next = mul i64 %mixed, -7046029254386353131  ; 2^64 over the golden ratio
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %count
  br i1 %more, label %next, label %done
done:
  %odd = or i64 %hash.next, 1
  ret i64 %odd
}
